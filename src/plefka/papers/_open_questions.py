"""Experiments on the questions that the two papers left open."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from .._exact.enumeration import all_states
from .._fit.data.moments import Moments
from .._fixed_point.quasi_newton import lbfgs
from .._free_energy.plefka import TAP, Plefka, Weiss
from .._models.ensembles import sherrington_kirkpatrick
from .._models.ising import Ising
from .._support.arrays import matmul, without_diagonal
from .._support.choice import choice_bounds, choose
from .._support.linalg import inverse_spd
from .._sweep.sweep import sweep
from .._train.annealed import ProductOfMeans
from .._train.solved import Enumeration, LinearResponse
from .._train.train import train
from . import _learning, _spin_glass
from ._learning import PROTOCOLS, Protocol
from ._tasks import encoder, symmetry


def ferromagnet(key: PRNGKeyArray, count: int) -> dict[str, Any]:
    """Test whether mean-field learning works on a ferromagnet, which has two modes.

    The spread of the couplings is J = 1.5, and their mean J₀ is varied.
    """
    means = (0.0, 1.0, 1.5, 2.0, 3.0, 4.0)
    targets = _spin_glass.draw_targets(key, count, 1.5, means)
    methods = ("independent", "weiss-lsq", "nmf", "tap-lsq", "bethe")
    runs = {method: _spin_glass.run_method(method, targets) for method in methods}
    return {"J": 1.5, **_spin_glass.summary(runs, means)}


def higher_orders(key: PRNGKeyArray, count: int) -> dict[str, Any]:
    """Test whether orders 3 and 4 of Plefka's expansion improve learning in the spin glass.

    At each order, eq. 7 of Kappen and Rodríguez is solved by least squares.
    """
    scales = (0.3, 0.5, 1.0, 1.5, 2.0, 3.0)
    targets = _spin_glass.draw_targets(key, count, scales)

    def learn(order: int, moments: Moments) -> tuple[Ising, Array, Array]:
        def model(x: Array) -> Ising:
            return Ising(without_diagonal(x + x.T) / 2)  # the means are 0, so the fields are 0

        def loss(x: Array) -> Array:
            curvature = jax.hessian(lambda m: Plefka(order).interaction(model(x), m))(0 * x[0])
            predicted = inverse_spd(jnp.eye(len(x)) + curvature)
            return jnp.sum(without_diagonal(predicted - moments.covariance) ** 2) / 2

        start = jnp.zeros_like(moments.covariance)
        found = lbfgs(jax.value_and_grad(loss), start, tol=1e-6, max_steps=1000, longest=0.05)
        return model(found.x), found.residual <= 1e-6, found.value > 1e-8

    runs = {
        f"order {k}": _spin_glass.run_learner(functools.partial(learn, k), targets)
        for k in (1, 2, 3, 4)
    }
    return _spin_glass.summary(runs, scales)


def hidden_units(key: PRNGKeyArray, count: int) -> dict[str, Any]:
    """Test whether linear response learns better than the product of means with hidden units.

    The teacher and the student each have 5 visible and 3 hidden units, and the teacher is an SK
    model with J = 0.7. The student is scored by the exact KL divergence over the visible units.
    """
    visible, size, stages, steps = 5, 8, 10, 20
    patterns, states = all_states(visible), all_states(size)
    estimators = {
        "product of means": ProductOfMeans(),
        "linear response, Weiss": LinearResponse(Weiss()),
        "linear response, TAP": LinearResponse(TAP()),
        "enumeration": Enumeration(),
    }

    def marginal(model: Ising) -> Array:
        joint = jax.nn.log_softmax(model.log_weight(states))
        return jax.nn.logsumexp(joint.reshape(-1, len(patterns)), axis=0)

    def one(key: PRNGKeyArray, name: str) -> tuple[Array, Array]:
        teacher_key, student_key, train_key = jax.random.split(key, 3)
        target = marginal(sherrington_kirkpatrick(teacher_key, size, scale=0.7, field_scale=0.3))

        def kl(model: Ising) -> Array:
            return jnp.sum(jnp.exp(target) * (target - marginal(model)))

        def stage(model: Ising, key: PRNGKeyArray) -> tuple[Ising, tuple[Array, Array]]:
            options: Any = {"estimator": estimators[name], "weights": jnp.exp(target)}
            training = train(model, patterns, optax.sgd(0.1), key=key, steps=steps, **options)
            return training.model, (kl(training.model), training.skipped.sum())

        start = sherrington_kirkpatrick(student_key, size, scale=0.2)
        later, skipped = jax.lax.scan(stage, start, jax.random.split(train_key, stages))[1]
        return jnp.r_[kl(start), later], skipped.sum() / (stages * steps * len(patterns))

    grid = {"name": list(estimators)}
    kl, skipped = sweep(one, grid, n_seeds=count, key=key, progress=False).values
    quartiles = np.percentile(kl, [25, 50, 75], axis=1).swapaxes(0, 1)
    return {
        "steps": steps * np.arange(stages + 1),
        "kl_quartiles": dict(zip(estimators, quartiles, strict=True)),
        "share_skipped": dict(zip(estimators, skipped.mean(axis=1), strict=True)),
    }


def larger_tasks(key: PRNGKeyArray, count: int) -> dict[str, Any]:
    """Compare mean-field learning with back-propagation on larger tasks than the paper's.

    Mean-field learning keeps the paper's settings.
    """
    cycles = 3000
    protocols = {
        "encoder-8-3-8": PROTOCOLS["encoder-4-2-4"]._replace(task=encoder(8)),
        "symmetry-10": PROTOCOLS["symmetry"]._replace(task=symmetry(10)),
    }
    results: dict[str, Any] = {}
    for name, protocol in protocols.items():
        learners = {
            "mft": _learning.experiment(protocol, "mft", cycles),
            "backprop": _back_propagation(protocol, cycles),
        }
        runs = {k: sweep(f, n_seeds=count, key=key, progress=False) for k, f in learners.items()}
        results[name] = {
            k: 100 * _learning.has_learned(run.values, protocol.streak).mean(axis=0)
            for k, run in runs.items()
        }
    return results


def _back_propagation(protocol: Protocol, cycles: int) -> Callable[[Array], Array]:
    """Return an experiment that trains a feed-forward network with the same layers as the task.

    The loss is the cross-entropy, and the optimiser is SGD with momentum.
    """
    task, optimizer = protocol.task, optax.sgd(0.1, momentum=0.9)
    data = jnp.asarray(task.data, np.float32)
    inputs, outputs = slice(task.n_inputs), slice(task.n_inputs, data.shape[1])
    hidden = slice(data.shape[1], None)

    def loss(net: Ising, batch: Array) -> tuple[Array, Array]:
        middle = matmul(batch[:, inputs], net.couplings[inputs, hidden]) + net.fields[None, hidden]
        top = matmul(jnp.tanh(middle), net.couplings[hidden, outputs]) + net.fields[None, outputs]
        margins = top * batch[:, outputs]
        return jax.nn.softplus(-2 * margins).sum(axis=1).mean(), jnp.all(margins > 0)

    def cycle(carry: tuple[Ising, Any], key: PRNGKeyArray) -> tuple[tuple[Ising, Any], Array]:
        size = protocol.batch_size
        if size is not None and task.weights is not None:
            batch = data[choose(key, choice_bounds(jnp.asarray(task.weights)), size)]
        else:
            batch = data if size is None else jax.random.choice(key, data, (size,))
        gradient, completed = jax.grad(loss, has_aux=True)(carry[0], batch)
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), completed

    def run(key: PRNGKeyArray) -> Array:
        model_key, key = jax.random.split(key)
        net = task.random_model(model_key, 0.5, dtype=np.float32)
        return jax.lax.scan(cycle, (net, optimizer.init(net)), jax.random.split(key, cycles))[1]

    return run


QUESTIONS = {
    "ferromagnet": ferromagnet,
    "higher-orders": higher_orders,
    "hidden-units": hidden_units,
    "larger-tasks": larger_tasks,
}
