"""Peterson and Anderson, section 3.2: the accuracy of mean-field theory in the XOR network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._exact.enumeration import exact_moments
from .._models.clamp import as_clamp, conditioned
from .._models.ising import Ising
from .._sample.sample import sample
from .._sample.schedule import Schedule
from .._support.arrays import matmul
from .._sweep.sweep import sweep
from .._train.annealed import ProductOfMeans
from .._train.inference import predict
from ._claims import Claim, above, below, bootstrap
from ._tasks import parity

SCALE = 2.5
TEMPERATURES = np.arange(50, 0, -1, dtype=np.float32)
HIDDEN = (1, 2, 4, 6, 8, 10, 12)
_INPUTS, _OUTPUT, _FIRST_HIDDEN = np.array([1.0, -1.0], np.float32), 2, 3
_CHAINS = 50
_LENGTHS = np.unique(np.geomspace(1, 10_000, 60).astype(int))


def _measure(model: Ising, key: PRNGKeyArray, sweeps: int, chains: int) -> tuple[Array, ...]:
    """Return heat-bath samples, the mean-field ⟨sᵢ⟩ and ⟨sᵢsⱼ⟩, and the exact ⟨sᵢ⟩ and ⟨sᵢsⱼ⟩."""
    n = model.fields.size
    clamp = (np.arange(n) < 2, np.pad(_INPUTS, (0, n - 2)))
    schedule = Schedule(TEMPERATURES, 10)
    states = sample(
        model, key, sweeps * chains, schedule=schedule, clamp=clamp, n_chains=chains, thin=1
    )
    estimator = ProductOfMeans(Schedule(TEMPERATURES))
    field = jnp.r_[_INPUTS, predict(model, _INPUTS[None], n - 2, estimator=estimator, key=key)[0]]
    clamped = as_clamp(clamp, model)
    _, means, covariance = exact_moments(conditioned(model, clamped))
    means = clamped.impose(means)
    pairs = covariance + jnp.outer(means, means)
    return states.reshape(sweeps, chains, n), field, jnp.outer(field, field), means, pairs


def convergence(key: PRNGKeyArray) -> dict[str, Any]:
    """Compute figures 3 to 6: running averages of the heat bath in one random network."""
    task, (model_key, key) = parity(2), jax.random.split(key)

    @jax.jit
    def run() -> tuple[Array, ...]:
        model = task.random_model(model_key, SCALE, dtype=np.float32)
        return _measure(model, key, int(_LENGTHS[-1]), _CHAINS)

    states, field, field_pairs, means, pairs = map(np.asarray, run())
    i, j = np.nonzero(np.triu(task.mask))

    def running(values: np.ndarray) -> np.ndarray:
        return (np.cumsum(values, axis=0)[_LENGTHS - 1].T / _LENGTHS).T

    def series(chains: np.ndarray, **lines: Any) -> dict[str, Any]:
        return {"bm": chains[:, 0], "band": np.percentile(chains, [10, 90], axis=1), **lines}

    def unit(k: int) -> dict[str, Any]:
        return series(running(states[..., k]), mft=field[k], exact=means[k])

    edge = (_OUTPUT, _FIRST_HIDDEN)
    product = running(states[..., _OUTPUT] * states[..., _FIRST_HIDDEN])
    deviation = np.abs(running(states[..., i] * states[..., j]) - field_pairs[i, j]).mean(axis=-1)
    return {
        "sweeps": _LENGTHS,
        "output": unit(_OUTPUT),
        "hidden": unit(_FIRST_HIDDEN),
        "pair": series(product, mft=field_pairs[edge], exact=pairs[edge]),
        "deviation": series(deviation, exact=np.abs(pairs - field_pairs)[i, j].mean()),
    }


def size_dependence(key: PRNGKeyArray, count: int) -> dict[str, Any]:
    """Compute figure 7: the mean-field error Δ of `count` random networks of each size.

    Δ is eq. 3.17, taken as a mean over the edges.
    """
    task = parity(2, n_hidden=max(HIDDEN))

    def one(key: PRNGKeyArray, hidden: Array) -> tuple[Array, ...]:
        # A smaller network is the largest one with some units disconnected, so that all sizes use
        # the same compiled code.
        used = jnp.arange(len(task.mask)) < _FIRST_HIDDEN + hidden
        edges, (model_key, key) = task.mask & used[:, None] & used[None], jax.random.split(key)
        full = task.random_model(model_key, SCALE, dtype=np.float32)
        model = Ising(jnp.where(edges, full.couplings, 0), full.fields)
        states, _, field_pairs, _, pairs = _measure(model, key, 1000, 1)
        sampled = matmul(states[:, 0].T, states[:, 0]) / len(states)
        return tuple(jnp.abs(x - field_pairs).mean(where=edges) for x in (sampled, pairs))

    grid = {"hidden": np.array(HIDDEN)}
    sampled, exact = sweep(one, grid, n_seeds=count, key=key, progress=False).values
    return {"hidden": HIDDEN, "bm": sampled, "exact": exact}


def claims(sizes: dict[str, Any]) -> list[Claim]:
    """Test the claims of section 3.2."""
    four = HIDDEN.index(4)
    fall = bootstrap(np.mean, sizes["bm"][-1] - sizes["bm"][four])
    return [
        above(
            "MFT has a systematic error Δ in correlations",
            "Δ from exact values",
            bootstrap(np.mean, sizes["exact"][four]),
        ),
        below("The error Δ falls with more hidden units", f"Δ at {HIDDEN[-1]} minus Δ at 4", fall),
    ]
