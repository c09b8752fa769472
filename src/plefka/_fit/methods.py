"""The table of named methods, and one compiled way to run any of them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._fixed_point.implicit import finite_part, nan_unless
from .._models.ising import Ising
from .._support.arrays import epsilon, unchecked
from .._support.linalg import inverse_spd
from .._support.trace_cache import cached_jit
from . import closed_forms
from .exact import MAX_SPINS, exact
from .least_squares import tap_lsq, weiss_lsq
from .method import Estimate, Method, Options
from .moments import Moments, smoothed
from .monte_carlo import monte_carlo
from .pseudolikelihood import pseudolikelihood
from .rows import Rows, moments_of

METHODS = {
    "independent": Method(closed_forms.independent),
    "nmf": Method(closed_forms.nmf, inverts=True),
    "tap": Method(closed_forms.tap, inverts=True),
    "weiss-lsq": Method(weiss_lsq, tolerances=(2e-5, 1e-11)),
    "tap-lsq": Method(tap_lsq, tolerances=(1e-5, 1e-10), footprint=lambda n: 60 * n**2),
    "bethe": Method(closed_forms.bethe, inverts=True),
    "sessak-monasson": Method(closed_forms.sessak_monasson, inverts=True),
    "pseudolikelihood": Method(
        pseudolikelihood, ("l2", "l1"), Rows, tolerances=(1e-5, 1e-9), footprint=lambda n: 50 * n**2
    ),
    "exact": Method(
        exact, ("l2",), footprint=lambda n: min(n, MAX_SPINS) ** 4 + 2 ** min(n, MAX_SPINS)
    ),
    "monte-carlo": Method(
        monte_carlo,
        ("l2",),
        also_rows=True,
        tolerances=(1, 1),
        footprint=lambda n: 30 * n**2 + 2e5 * n,
    ),
}


def check_method(name: str) -> None:
    """Refuse a name that is no method."""
    if name not in ("auto", *METHODS):
        raise ValueError(f"There is no method {name!r}. Choose from auto, {', '.join(METHODS)}.")


def run(
    name: str, data: Rows | Moments, options: Options, valid: Any = True
) -> tuple[Ising, Estimate]:
    """The model that a method fits, NaN if `data` is singular for it, and how the run went."""
    method = METHODS[name]
    extra = (data if isinstance(data, Rows) else None,) if method.also_rows else ()
    data = moments_of(data) if method.reads is Moments else data
    valid = np.asarray(valid) if isinstance(valid, bool) else valid
    offset, *summary = _run(name, data, options, valid, *extra)
    return unchecked(Ising, *summary[:2], offset), Estimate(*summary)


@cached_jit
def _run(name: str, data: Any, options: Options, valid: Any, *extra: Any) -> tuple[Array, ...]:
    method = METHODS[name]
    valid &= (options.pseudocount >= 0) & (options.pseudocount < 1) & (options.l2 >= 0)
    valid &= options.l1 is None or options.l1 >= 0
    if method.reads is Moments:
        moments = smoothed(data, options.pseudocount)
        valid &= jnp.all(jnp.abs(moments.means) < 1)
        if method.inverts:
            valid &= _has_full_rank(moments)
        data = _harmless_unless(valid, moments)
    else:
        valid &= jnp.all((1 - options.pseudocount) * jnp.abs(data.means()) < 1)
    found = method.run(data, options, *extra)
    valid &= jnp.all(jnp.isfinite(found.couplings)) & jnp.all(jnp.isfinite(found.fields))
    couplings, fields = (nan_unless(valid, finite_part(x)) for x in found[:2])
    residual = jnp.where(valid, jnp.asarray(found.residual, fields.dtype), jnp.nan)
    rootless = jnp.asarray(found.rootless, jnp.int32)
    return jnp.zeros_like(residual), couplings, fields, valid & found.converged, residual, rootless


def _has_full_rank(moments: Moments) -> Bool[Array, ""]:
    """Whether every spin keeps more variance than rounding once the others are regressed out."""
    inflation = jnp.diagonal(inverse_spd(moments.covariance)) * jnp.diagonal(moments.covariance)
    return jnp.all(inflation < 0.01 / epsilon(inflation.dtype))


def _harmless_unless(valid: Array, moments: Moments) -> Moments:
    """Independent spins in place of singular ones, whose NaN would reach shared parameters."""
    identity = jnp.eye(moments.means.size, dtype=moments.means.dtype)
    means = jnp.where(valid, moments.means, 0)
    return Moments(means, jnp.where(valid, moments.covariance, identity), moments.n_samples)
