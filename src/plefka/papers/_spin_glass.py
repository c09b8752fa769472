"""Kappen and Rodríguez, section 5: learning a Sherrington-Kirkpatrick model from its moments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from .._exact.enumeration import all_states, exact_moments
from .._fit.data.moments import Moments
from .._fit.fit import fit
from .._models.ensembles import sherrington_kirkpatrick
from .._models.ising import Ising
from .._sweep.sweep import sweep
from ._claims import Claim, above, below, bootstrap

SIZE = 10
SCALES = (0.1, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0)
METHODS = ("independent", "weiss-lsq", "nmf", "tap-lsq", "exact")
# Tables and figures name the methods as the paper does.
PAPER_NAMES = {
    "independent": "factorised",
    "weiss-lsq": "Weiss",
    "nmf": "Weiss with diagonal weights",
    "tap-lsq": "TAP",
    "bethe": "Bethe",
    "exact": "exact learning",
}


def divergence(target: Ising, model: Ising) -> Array:
    """Return the exact KL(target ‖ model), which is eq. 2 of the paper."""
    states = all_states(target.fields.size)
    log_p, log_q = (jax.nn.log_softmax(m.log_weight(states)) for m in (target, model))
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q))


def draw_targets(
    key: PRNGKeyArray, count: int, scales: ArrayLike, means: ArrayLike = 0.0
) -> tuple[Ising, Moments]:
    """Draw `count` models in zero field for each J and J₀, and return them with their moments.

    `scales` holds the values of J and `means` those of J₀. The results have a row for each setting.
    """
    settings = np.stack(np.broadcast_arrays(scales, means), axis=1)

    def one(key: PRNGKeyArray, row: Array) -> tuple[Ising, Moments]:
        key, (scale, mean) = jax.random.fold_in(key, row), jnp.asarray(settings)[row]
        model = sherrington_kirkpatrick(key, SIZE, scale=scale, mean=mean)
        return model, Moments(*exact_moments(model)[1:])

    grid = {"row": np.arange(len(settings))}
    return sweep(one, grid, n_seeds=count, key=key, progress=False).values


def run_learner(
    learn: Callable[[Moments], tuple[Ising, Array, Array]], targets: tuple[Ising, Moments]
) -> dict[str, np.ndarray]:
    """Learn each target from its moments, and return the KL divergences and the learner's flags.

    `learn` returns a model, whether it converged, and whether its equations had no root.
    """
    rows, count = targets[0].offset.shape

    def one(_: PRNGKeyArray, row: Array, column: Array) -> dict[str, Array]:
        target, moments = jax.tree.map(lambda x: jnp.asarray(x)[row, column], targets)
        model, converged, rootless = learn(moments)
        return {"kl": divergence(target, model), "converged": converged, "rootless": rootless}

    # Each J gets its own chunk, so that easy instances do not wait for the hardest ones.
    grid = {"row": np.arange(rows), "column": np.arange(count)}
    results = sweep(one, grid, chunk_size=count, progress=False).values
    return {name: values[..., 0] for name, values in results.items()}


def run_method(method: str, targets: tuple[Ising, Moments]) -> dict[str, np.ndarray]:
    """Call `run_learner` with one of the methods of `fit`."""

    def learn(moments: Moments) -> tuple[Ising, Array, Array]:
        found = fit(moments, method)
        return found.model, found.converged, found.rootless > 0

    return run_learner(learn, targets)


def finite_mean(values: np.ndarray) -> float:
    """Return the mean of the finite entries, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else np.nan


def summary(runs: dict[str, dict[str, np.ndarray]], settings: tuple[float, ...]) -> dict[str, Any]:
    """Return the mean KL divergences of the finite fits, and counts of each kind of failure."""

    def by_setting(values: Any) -> dict[str, Any]:
        return {str(setting): value for setting, value in zip(settings, values, strict=True)}

    return {
        "kl": {name: by_setting(map(finite_mean, run["kl"])) for name, run in runs.items()},
        "kl_instances": {name: by_setting(run["kl"]) for name, run in runs.items()},
        "singular": {n: by_setting(np.sum(~np.isfinite(r["kl"]), axis=1)) for n, r in runs.items()},
        "rootless": {n: by_setting(r["rootless"].sum(axis=1)) for n, r in runs.items()},
        "not_converged": {n: by_setting(np.sum(~r["converged"], axis=1)) for n, r in runs.items()},
    }


def claims(runs: dict[str, dict[str, np.ndarray]]) -> list[Claim]:
    """Test the conclusions of sections 5 and 6. Methods are compared on the same instances."""
    kl = {name: dict(zip(SCALES, run["kl"], strict=True)) for name, run in runs.items()}

    def gain(worse: str, better: str, scale: float) -> Any:
        return bootstrap(finite_mean, kl[worse][scale] - kl[better][scale])

    def beats(
        claim: str, worse: str, better: str, scales: tuple[float, ...], change: str = "reduction"
    ) -> list[Claim]:
        measure = f"{change} in KL"
        return [above(f"{claim}, J = {j:g}", measure, gain(worse, better, j)) for j in scales]

    ratio = bootstrap(finite_mean, kl["tap-lsq"][0.5] / kl["independent"][0.5])
    worst = bootstrap(np.max, np.abs(runs["exact"]["kl"]).max(axis=0))
    return [
        below("TAP works well on paramagnets, J = 0.5", "TAP's KL / factorised KL", ratio, 0.1),
        *beats("TAP beats Weiss", "weiss-lsq", "tap-lsq", (0.5, 1.0, 2.0, 3.0)),
        *beats("Diagonal weights help", "weiss-lsq", "nmf", (0.3, 0.5)),
        *beats("Diagonal weights hurt", "nmf", "weiss-lsq", (1.5, 2.0), change="increase"),
        *beats("TAP beats diagonal weights too", "nmf", "tap-lsq", (0.5, 1.0, 2.0)),
        below("Exact learning gives zero KL", "largest KL at any J", worst, 1e-6),
    ]
