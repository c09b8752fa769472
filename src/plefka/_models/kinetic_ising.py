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
    """The kinetic Ising model: a Markov chain of spins that are all updated at the same time.

    Given the current state s, the next spins s′ are independent, with P(s′ᵢ | s) ∝ exp(s′ᵢ(hᵢ + Σⱼ
    Jᵢⱼsⱼ)). The model has no energy function, so use `simulate`, `evolve` and `stationary` with it
    instead of `solve`.

    Args:
        couplings: The matrix J, of shape `(n, n)`, which need not be symmetric. Entry `[i, j]` is
            the effect of spin j on spin i, and `[i, i]` is the effect of a spin's previous state on
            its next state.
        fields: The fields h, of shape `(n,)`, or of shape `(steps, n)` if they vary in time. They
            are zero by default.
    """

    couplings: Float[Array, "n n"]
    fields: Float[Array, "*steps n"]

    def __init__(self, couplings: ArrayLike, fields: ArrayLike | None = None) -> None:
        dtype, matrix = float_dtype(couplings, fields), as_array(couplings, "couplings")
        vector = np.zeros(matrix.shape[:1]) if fields is None else as_array(fields, "fields")
        _check(matrix, vector)
        self.couplings, self.fields = cast(matrix, dtype), cast(vector, dtype)

    def log_likelihood(self, rows: ArrayLike) -> Float[Array, " transitions"]:
        """Return the log-probability of each transition in a sequence of states, in nats.

        Args:
            rows: Two or more ±1 states in time order, with one state per row. If the fields vary in
                time, row t is taken to be drawn under `fields[t]`, as in `simulate`.

        Returns:
            log P(row t | row t - 1) for each row except the first.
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
    """Raise an error unless `chain` is a single, valid `KineticIsing` model."""
    if isinstance(getattr(chain, "model", None), KineticIsing):
        raise ValueError(f"chain is a {type(chain).__name__}. Pass its .model attribute.")
    check_instance(chain, KineticIsing, "chain", "plefka.KineticIsing(couplings, fields)")
    _check(chain.couplings, chain.fields)


def fields_in_time(chain: KineticIsing, n_steps: int) -> Float[Array, "n_steps n"]:
    """Return the fields of the first `n_steps` steps, with one row per step."""
    if chain.fields.ndim == 1:
        return jnp.broadcast_to(chain.fields, (n_steps, len(chain.fields)))
    if len(chain.fields) < n_steps:
        raise ValueError(
            f"The fields are given for {len(chain.fields):,} steps, but {n_steps:,} steps were "
            "requested. Give the fields a row for each step, or request fewer steps."
        )
    return chain.fields[:n_steps]


def _check(couplings: Any, fields: Any) -> None:
    n = couplings.shape[-1:]
    if couplings.shape != 2 * n or not couplings.size or fields.shape[-1:] != n or fields.ndim > 2:
        raise ValueError(
            f"couplings has shape {couplings.shape} and fields has shape {fields.shape}. Pass "
            "couplings of shape (n, n), and fields of shape (n,) or (steps, n). Use jax.vmap for a "
            "batch."
        )
    check_finite(couplings, "couplings")
    check_finite(fields, "fields", "To clamp a spin, use a large field such as ±20.")
