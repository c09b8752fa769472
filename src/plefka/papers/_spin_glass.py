"""Kappen and Rodríguez, section 5: learning an SK model from its exact moments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._fit.fit import fit
from .._fit.moments import Moments
from .._models.ensembles import sherrington_kirkpatrick
from .._models.enumeration import all_states, exact_moments
from .._models.ising import Ising
from ._claims import Claim, above, below, bootstrap

SIZE = 10
SCALES = (0.1, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0)
METHODS = ("independent", "weiss-lsq", "nmf", "tap-lsq", "exact")


def divergence(target: Ising, model: Ising) -> Array:
    """KL(target ‖ model), eq. 2."""
    states = all_states(target.fields.size)
    log_p, log_q = (jax.nn.log_softmax(m.log_weight(states)) for m in (target, model))
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q))


@jax.jit
def draw_targets(keys: PRNGKeyArray, scales: Array, means: Array) -> tuple[Ising, Moments]:
    """For each J and J₀ and each key, a model in zero field and its moments, in one flat batch."""

    def one(key: PRNGKeyArray, index: Array) -> tuple[Ising, Moments]:
        key = jax.random.fold_in(key, index)
        model = sherrington_kirkpatrick(key, SIZE, scale=scales[index], mean=means[index])
        return model, Moments(*exact_moments(model)[1:])

    indices = jnp.repeat(jnp.arange(len(scales)), len(keys))
    return jax.vmap(one)(jnp.tile(keys, len(scales)), indices)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _fit_all(method: str, targets: Ising, moments: Moments, instances: int) -> dict[str, Array]:
    def one(problem: tuple[Ising, Moments]) -> dict[str, Array]:
        found = fit(problem[1], method)
        kl = divergence(problem[0], found.model)
        return {"kl": kl, "converged": found.converged, "rootless": found.rootless > 0}

    # One vmap for each J, so that easy instances do not wait for the hardest.
    results = jax.lax.map(one, (targets, moments), batch_size=instances)
    return {name: values.reshape(-1, instances) for name, values in results.items()}


def run_method(
    method: str, targets: tuple[Ising, Moments], instances: int
) -> dict[str, np.ndarray]:
    """Each instance's KL divergence and flags, with a row for each setting."""
    return jax.tree.map(np.asarray, _fit_all(method, *targets, instances))


def finite_mean(values: np.ndarray) -> float:
    """The mean of the finite entries; NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else np.nan


def summary(runs: dict[str, dict[str, np.ndarray]], settings: tuple[float, ...]) -> dict[str, Any]:
    """Mean divergences over the finite instances, and counts of all that went amiss."""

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
    """The conclusions of sections 5 and 6. Differences are paired by instance."""
    kl = {name: dict(zip(SCALES, run["kl"], strict=True)) for name, run in runs.items()}

    def gain(worse: str, better: str, scale: float) -> Any:
        return bootstrap(finite_mean, kl[worse][scale] - kl[better][scale])

    def beats(claim: str, worse: str, better: str, scales: tuple[float, ...]) -> list[Claim]:
        return [above(f"{claim}, J = {j:g}", "KL saved", gain(worse, better, j)) for j in scales]

    share = bootstrap(finite_mean, kl["tap-lsq"][0.5] / kl["independent"][0.5])
    worst = bootstrap(np.max, np.abs(runs["exact"]["kl"]).max(axis=0))
    return [
        below("Works well on paramagnets, J = 0.5", "TAP's KL / factorised", share, 0.1),
        *beats("TAP beats Weiss", "weiss-lsq", "tap-lsq", (0.5, 1.0, 2.0, 3.0)),
        *beats("Diagonal weights help", "weiss-lsq", "nmf", (0.3, 0.5)),
        *beats("Diagonal weights hurt", "nmf", "weiss-lsq", (1.5, 2.0)),
        *beats("TAP beats diagonal weights too", "nmf", "tap-lsq", (0.5, 1.0, 2.0)),
        below("Exact learning gives zero KL", "largest KL at any J", worst, 1e-6),
    ]
