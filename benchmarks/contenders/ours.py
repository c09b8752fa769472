"""plefka. Rows that time a part of an algorithm against its floor reach into private modules."""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import plefka as pf
from plefka._fit.data.inputs import as_inputs
from plefka._fit.methods.pseudolikelihood import OnSpins
from plefka._fit.methods.table import make_options
from plefka._fixed_point.driver import Plan, begin, iterate
from plefka._models.clamp import as_clamp


def _model(couplings, fields, edges=None):
    return (
        pf.Ising(couplings, fields) if edges is None else pf.SparseIsing(edges, couplings, fields)
    )


def _means(model, free_energy, tol):
    solution = pf.solve(model, free_energy, tol=tol)
    return jnp.where(solution.converged, solution.means, jnp.nan)


def _with_gradient(model, free_energy, tol=None):
    def loss(model):
        means = _means(model, free_energy, tol)
        return jnp.sum(means**2) / 2, means

    gradient, means = eqx.filter_grad(loss, has_aux=True)(model)
    return {"means": means, "gradient": gradient.fields, "by_couplings": gradient.couplings}


def tap(couplings, fields, tol):
    model, run = pf.Ising(couplings, fields), jax.jit(lambda model: _means(model, pf.TAP(), tol))
    return lambda: {"means": run(model)}


def tap_gradient(couplings, fields, tol=None):
    model, run = pf.Ising(couplings, fields), jax.jit(lambda x: _with_gradient(x, pf.TAP(), tol))
    return lambda: run(model)


def eager(couplings, fields):
    model = pf.Ising(couplings, fields)
    return lambda: {"means": pf.solve(model).means}


def batch(couplings, fields, tol, gradient=False):
    def one(w, h):
        model = pf.Ising(w, h)
        return (
            _with_gradient(model, pf.TAP(), tol)
            if gradient
            else {"means": _means(model, pf.TAP(), tol)}
        )

    run = jax.jit(jax.vmap(one, (0 if couplings.ndim > 2 else None, 0)))
    arguments = jax.device_put((couplings, fields))
    return lambda: run(*arguments)


def sweep(n):
    def experiment(key):
        return pf.solve(pf.sherrington_kirkpatrick(key, n, scale=0.5, field_scale=0.3)).log_z

    return lambda: {"values": pf.sweep(experiment, n_seeds=100).values}


def tap_covariance(couplings, fields, tol):
    model = pf.Ising(couplings, fields)
    solution = pf.solve(model, tol=tol)
    return lambda: {"covariance": pf.covariance(model, solution)}


def tap_steps(couplings, fields, steps):
    """Whole steps of Anderson's solver, with no lagged Onsager term and no checks."""
    model = pf.Ising(couplings)
    equations = pf.TAP()._equations(model, jnp.float32(1), as_clamp(None, model))

    def one(equations, own):
        equations = eqx.tree_at(lambda x: x.fields, equations, own)
        plan = Plan(jnp.float32(-1), jnp.int32(steps - 1))
        return iterate(pf.Anderson(), equations, begin(equations, own, plan), plan).point.output

    run = jax.jit(jax.vmap(one, (None, 0)) if len(fields) > 1 else one)
    fields = jnp.asarray(fields.squeeze())
    return lambda: {"means": run(equations, fields)}


def bethe(tol, gradient, **parts):
    model = _model(**parts)

    @jax.jit
    def run(model):
        if gradient:  # by the fields alone, as the peer's is
            return _with_gradient(model, pf.Bethe(), tol) | {"by_couplings": 0.0}
        return {"means": _means(model, pf.Bethe(), tol), "gradient": 0.0}

    return lambda: run(model)


def bethe_steps(steps, **parts):
    model = _model(**parts)

    @jax.jit
    def run(model):
        equations = pf.Bethe()._equations(model, jnp.float32(1), as_clamp(None, model))
        x = jax.lax.fori_loop(
            1,
            steps,
            lambda _, x: x + equations.evaluate(x).step,
            jnp.zeros_like(equations.graph.edge_couplings()),
        )
        return {"residual": equations.evaluate(x).residual}

    return lambda: run(model)


def lattice(name, gradient=False, **parts):
    model, free_energy = _model(**parts), getattr(pf, name)()

    @jax.jit
    def run(model):
        if gradient:
            return _with_gradient(model, free_energy)
        solution = pf.solve(model, free_energy)
        return {"converged": solution.converged, "steps": solution.steps, "means": solution.means}

    return lambda: run(model)


def series(order, **parts):
    model = _model(**parts)
    run, planned = jax.jit(_with_gradient), pf.Plefka(order).for_graph(model)
    return lambda: run(model, planned)


def kikuchi(**parts):
    model = _model(**parts)
    run, planned = jax.jit(_with_gradient), pf.Kikuchi.for_graph(model)
    return lambda: run(model, planned)


def series_steps(order, steps, **parts):
    model = _model(**parts)

    @jax.jit
    def run(model, series):
        equations = series._equations(model, jnp.float32(1), as_clamp(None, model))
        x = jax.lax.fori_loop(1, steps, lambda _, x: x + equations.evaluate(x).step, model.fields)
        return {"means": equations.evaluate(x).output}

    planned = pf.Plefka(order).for_graph(model)
    return lambda: run(model, planned)


def _with_gradient_by_parts(model, free_energy):
    def loss(model):
        means = _means(model, free_energy, None)
        return jnp.sum(means**2) / 2, means

    run = jax.jit(jax.grad(loss, has_aux=True))

    def result():
        gradient, means = run(model)
        return {"means": means, "gradient": jax.tree.leaves(gradient.operator)[0]}

    return result


def hopfield(patterns, fields):
    model = pf.Model(pf.units.Spin(), pf.operators.LowRank(patterns), fields)
    return _with_gradient_by_parts(model, pf.TAP())


def _image(kernel, fields):
    operator = pf.operators.Convolution(kernel, 2 * (round(len(fields) ** 0.5),))
    return pf.Model(pf.units.Categorical(fields.shape[1]), operator, fields)


def image(name, **parts):
    return _with_gradient_by_parts(_image(**parts), getattr(pf, name)())


def image_steps(name, steps, **parts):
    model, free_energy = _image(**parts), getattr(pf, name)()

    @jax.jit
    def run(model):
        equations = free_energy._equations(model, jnp.float32(1), as_clamp(None, model))
        x = jax.lax.fori_loop(1, steps, lambda _, x: x + equations.evaluate(x).step, model.fields)
        return {"means": equations.evaluate(x).output}

    return lambda: run(model)


def crf(name, truth, tol=None, **parts):
    def loss(parts):
        kernel = pf.operators.GaussianKernel(parts["features"], parts["strength"])
        operator = pf.operators.Kronecker(kernel, parts["compatibility"])
        model = pf.Model(pf.units.Categorical(parts["fields"].shape[1]), operator, parts["fields"])
        found = pf.solve(model, getattr(pf, name)(), tol=tol)
        means = jnp.where(found.converged, found.means, jnp.nan)
        return -found.log_marginals[np.arange(len(truth)), truth].mean(), {"means": means}

    run, parts = jax.jit(jax.grad(loss, has_aux=True)), jax.device_put(parts)

    def result():
        gradients, means = run(parts)
        return gradients | means

    return result


def exact(path):
    jax.config.update("jax_enable_x64", True)  # as the peer is
    model = pf.io.read_model(path).model

    def run():
        found = pf.infer(model)
        return {"log_z": found.log_z, "marginals": found.marginals}

    return run


def max_cut(edges, runs, sweeps):
    model = pf.SparseIsing(edges, -1.0)

    def run():
        start, keys = time.process_time(), map(jax.random.key, range(runs))
        spins = np.array([pf.ground_state(model, key=key, n_sweeps=sweeps) for key in keys])
        return {"spins": spins, "cpu_seconds": time.process_time() - start}

    return run


def heat_bath(chains, sweeps, **parts):
    model, key = _model(**parts), jax.random.key(0)
    options = {"n_chains": chains, "schedule": pf.Schedule([1.0], sweeps - 1), "thin": 1}
    return lambda: {"spins": pf.sample(model, key, chains, **options)}


def many_heat_baths(couplings, fields, chains, width):
    def draw(parts):
        return pf.sample(pf.Ising(*parts), jax.random.key(0), chains)

    return _in_chunks(draw, (couplings, fields), width)


def _in_chunks(function, batch, width):
    """Under `vmap`, `width` at a time; for a width of 0, with no `vmap`."""
    run = jax.jit(lambda batch: jax.lax.map(function, batch, batch_size=width or None))
    batch = jax.device_put(batch)
    return lambda: {"values": run(batch)}


def rbm_epoch(data, hidden, batch, estimator):
    rows, key = jnp.asarray(np.where(data, 1, -1), jnp.float32), jax.random.key(0)
    model, optimizer = pf.RBM.from_data(key, rows, hidden), optax.sgd(0.01)
    kind = pf.PersistentMeans() if estimator == "tap" else pf.ContrastiveDivergence(persistent=True)
    options = {"key": key, "steps": len(rows) // batch, "batch_size": batch, "estimator": kind}
    return lambda: {"weights": pf.train(model, rows, optimizer, **options).model.weights}


def bootstrap(data, count):
    def run():
        found = pf.fit(data, "elasso")
        draws = pf.bootstrap(found, data, n_resamples=count).coupling_draws
        return {"couplings": found.model.couplings, "mean": draws.mean(axis=0)}

    return run


def pseudolikelihood(data):
    return lambda: {"couplings": pf.fit(data, "pseudolikelihood", tol=1e-4).model.couplings}


def boltzmann(path, tol):
    def run():
        found = pf.fit(pf.io.read_alignment(path), "monte-carlo", pseudocount=0.001, tol=tol)
        assert found.converged
        return {"couplings": found.model.couplings, "fields": found.model.fields}

    return run


def kinetic(data):
    return lambda: {"couplings": pf.fit(data, "kinetic-likelihood", tol=1e-4).model.couplings}


def pseudolikelihood_pass(data):
    inputs = as_inputs(data)
    rows, options = inputs.data, make_options(inputs, "pseudolikelihood")
    theta, means = jnp.full(2 * data.shape[1:], 0.01), rows.means()
    run, problem = eqx.filter_jit(OnSpins.loss_and_gradient), OnSpins(rows, means, options)
    return lambda: dict(zip(("loss", "gradient"), run(problem, theta), strict=True))


def sparse_regression(designs, observations, density, noise_variance, tol):
    def means(*data):
        model = pf.linear_regression(pf.units.SpikeAndSlab(density), *data, noise_variance)
        return _means(model, pf.AdaptiveTAP(), tol)

    run, arguments = jax.jit(jax.vmap(means)), jax.device_put((designs, observations))
    return lambda: {"means": run(*arguments)}
