"""The kinetic Ising model."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, matmul
from .._support.checks import as_spins, check_finite, check_instance
from .._support.summary import batch_of, span, summary


class KineticIsing(eqx.Module):
    """Spins that all update at once: P(s′ᵢ | s) ∝ exp(s′ᵢ(hᵢ + Σⱼ Jᵢⱼsⱼ)).

    It has no energy, so it takes `simulate`, `evolve` and `stationary` in place of `solve`.

    Args:
        couplings: J, any `(n, n)` matrix. Entry `[i, j]` acts on i from j, and `[i, i]` is memory.
        fields: h, of shape `(n,)`, or `(steps, n)` with a row for each step; zero by default.
    """

    couplings: Float[Array, "n n"]
    fields: Float[Array, "*steps n"]

    def __init__(self, couplings: ArrayLike, fields: ArrayLike | None = None) -> None:
        dtype, matrix = float_dtype(couplings, fields), as_array(couplings, "couplings")
        vector = np.zeros(matrix.shape[:1]) if fields is None else as_array(fields, "fields")
        _check(matrix, vector)
        self.couplings, self.fields = cast(matrix, dtype), cast(vector, dtype)

    def log_likelihood(self, rows: ArrayLike) -> Float[Array, " transitions"]:
        """log P(row | the row before) in nats, for each but the first of ±1 rows in time order.

        Where fields vary, row t was drawn under `fields[t]`, as in `simulate`.
        """
        check_chain(self)
        spins, n = as_spins(rows, "rows", self.couplings.dtype), len(self.couplings)
        if spins.ndim != 2 or spins.shape[1] != n or len(spins) < 2:
            raise ValueError(f"rows has shape {spins.shape}. Pass two or more rows of {n} spins.")
        local = matmul(spins[:-1], self.couplings.T) + fields_in_time(self, len(spins))[1:]
        return -jnp.logaddexp(0, -2 * spins[1:] * local).sum(axis=1)

    @summary
    def __repr__(self) -> str:
        *batch, _, n = self.couplings.shape
        text = f"{batch_of(tuple(batch))}{n:,} spins, {self.couplings.dtype}; "
        return f"{text}couplings {span(self.couplings)}, fields {span(self.fields)}"


def check_chain(chain: Any) -> None:
    """Refuse what is not one kinetic model."""
    if isinstance(getattr(chain, "model", None), KineticIsing):
        raise ValueError(f"chain is a {type(chain).__name__}. Pass its .model.")
    check_instance(chain, KineticIsing, "chain", "plefka.KineticIsing(couplings, fields)")
    _check(chain.couplings, chain.fields)


def fields_in_time(chain: KineticIsing, n_steps: int) -> Float[Array, "n_steps n"]:
    """Those of the first steps."""
    if chain.fields.ndim == 1:
        return jnp.broadcast_to(chain.fields, (n_steps, len(chain.fields)))
    if len(chain.fields) < n_steps:
        raise ValueError(
            f"The fields are given for {len(chain.fields):,} steps, and {n_steps:,} are asked for. "
            "Give a row for each step."
        )
    return chain.fields[:n_steps]


def _check(couplings: Any, fields: Any) -> None:
    n = couplings.shape[-1:]
    if couplings.shape != 2 * n or not couplings.size or fields.shape[-1:] != n or fields.ndim > 2:
        raise ValueError(
            f"couplings has shape {couplings.shape} and fields {fields.shape}. Pass (n, n), with "
            "(n,) or (steps, n); and use jax.vmap for a batch."
        )
    check_finite(couplings, "couplings")
    check_finite(fields, "fields", "A field of ±20 holds a spin.")
