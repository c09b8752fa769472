"""Each family's exact log Z, means and covariance, under a clamp and with finite fields."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._support.arrays import matmul
from .._support.device import sized
from .base import AbstractModel
from .binary import log_2cosh
from .clamp import Clamp, conditioned
from .enumeration import check_enumerable, exact_moments, log_odds
from .ising import Ising
from .potts import Potts
from .rbm import RBM
from .sparse import SparseIsing

MAX_STATES = 2**26
_CELLS, _MORE_CELLS = 2**18, 2**22  # of a chunk

Sums = tuple[Float[Array, ""], Array, Callable[[], Array]]  # the covariance only on request


def log2_states(model: AbstractModel) -> float:
    """The size of an exact sum, as the number of spins that would have as many states."""
    if isinstance(model, RBM):
        return min(model.weights.shape)
    return len(model.fields) * (math.log2(model.fields.shape[1]) if isinstance(model, Potts) else 1)


@functools.singledispatch
def exact_sums(model: AbstractModel, clamp: Clamp) -> Sums:
    """By default, as derivatives of log Z."""

    def log_z(fields: Array) -> Array:
        return _log_partition(model._with_fields(fields), clamp)

    def covariance() -> Array:
        shape, push = model.fields.shape, jax.linearize(jax.grad(log_z), model.fields)[1]
        basis = jnp.eye(model.fields.size, dtype=model.fields.dtype).reshape(-1, *shape)
        rows = jax.lax.map(lambda y: clamp.free(push(clamp.free(y))).ravel(), basis, batch_size=16)
        return ((rows + rows.T) / 2).reshape(2 * shape)

    value, means = jax.value_and_grad(log_z)(model.fields)
    return value, clamp.impose(means), covariance


@exact_sums.register
def _(model: Ising | SparseIsing, clamp: Clamp) -> Sums:
    check_enumerable(model.fields.size)
    log_z, means, covariance = exact_moments(conditioned(model.to_dense(), clamp))
    held = clamp.mask[:, None] | clamp.mask[None]
    return log_z, clamp.impose(means), lambda: jnp.where(held, 0, covariance)


def exact_local_fields(model: AbstractModel, clamp: Clamp) -> Array:
    """The fields in which independent units have the exact marginals, but for the held entries.

    They come from each state's own probability, which keeps its digits where a mean rounds to ±1.
    """
    if isinstance(model, Ising | SparseIsing):
        return log_odds(conditioned(model.to_dense(), clamp)) / 2
    if isinstance(model, Potts):
        return _logarithm(exact_sums(model, clamp)[1])
    bonus = jnp.zeros_like(model.fields, shape=(2, model.fields.size))
    down, up = _logarithm(jax.grad(lambda x: _log_partition(model, clamp, x))(bonus))
    return (up - down) / 2


def _logarithm(p: Array) -> Array:
    return jnp.log(jnp.maximum(p, jnp.finfo(p.dtype).tiny))


def _with_bonus(log_weights: Array, digits: Array, bonus: Array | None) -> Array:
    """`bonus` has a row of further log-weights for the spins at -1, and one for those at +1."""
    if bonus is None:
        return log_weights
    return log_weights + jnp.where(digits == 0, bonus[0, :, None], bonus[1, :, None]).sum(axis=0)


@functools.singledispatch
def _log_partition(model: AbstractModel, clamp: Clamp, bonus: Array | None = None) -> Array:
    def weights(digits: Array) -> Array:
        spins = (2 * digits - 1).astype(model.fields.dtype)
        return _with_bonus(_obeying(clamp, spins, model._mean_weight), digits, bonus)

    return _sum(len(model.fields), 2, model.fields.size, weights, "spins")


@_log_partition.register
def _(model: Potts, clamp: Clamp) -> Array:
    n, q = model.fields.shape

    def weights(digits: Array) -> Array:
        columns = jax.nn.one_hot(digits, q, dtype=model.fields.dtype, axis=1)
        return _obeying(clamp, columns, model._mean_weight)

    return _sum(n, q, n * q, weights, "units")


@_log_partition.register
def _(model: RBM, clamp: Clamp, bonus: Array | None = None) -> Array:
    size, weights = smaller_layer(model, clamp, bonus)
    return _sum(size, 2, len(model.fields) - size, weights, "units in the smaller layer")


def smaller_layer(
    model: RBM, clamp: Clamp, bonus: Array | None = None
) -> tuple[int, Callable[[Array], Array]]:
    """Its size, and its log-weights for columns of 0/1 digits, with the other layer summed out."""
    order = slice(None, None, 1 if model.weights.shape[0] < model.weights.shape[1] else -1)
    (own, other), masks, values = (model._layers(x)[order] for x in (model.fields, *clamp))
    couplings = model.weights.T if order.step == 1 else model.weights
    bonuses: Any = [None] * 2 if bonus is None else [x.T for x in model._layers(bonus.T)[order]]

    def marginal(spins: Array) -> Array:
        local = matmul(couplings, spins) + other[:, None]
        if bonus is None:
            free = log_2cosh(local)
        else:
            free = jnp.logaddexp(bonuses[1][0, :, None] - local, bonuses[1][1, :, None] + local)
        terms = jnp.where(masks[1][:, None], values[1][:, None] * local, free)
        return terms.sum(axis=0) + matmul(own, spins) + model.offset

    def weights(digits: Array) -> Array:
        spins = (2 * digits - 1).astype(own.dtype)
        obeying = _obeying(Clamp(masks[0], values[0]), spins, marginal)
        return _with_bonus(obeying, digits, bonuses[0])

    return len(own), weights


def _obeying(clamp: Clamp, columns: Array, log_weights: Callable[[Array], Array]) -> Array:
    broken = clamp.mask[..., None] & (columns != clamp.values[..., None])
    return _unless(jax.lax.collapse(broken, 0, -1).any(axis=0), log_weights(columns))


def _unless(excluded: Array, log_weights: Array) -> Array:
    # With -inf, a chunk in which every state is excluded would have NaN derivatives.
    return jnp.where(excluded, jnp.finfo(log_weights.dtype).min / 2, log_weights)


def _sum(n: int, q: int, width: int, log_weights: Callable[[Array], Array], units: str) -> Any:
    """log Σ exp(log_weights) over the qⁿ columns of n digits, each of which needs `width` cells."""
    if q**n > MAX_STATES:
        raise ValueError(
            f"Exact enumeration of {n} {units} would visit {q}^{n} states, and the limit is "
            f"2^{MAX_STATES.bit_length() - 1}. Use an approximation such as plefka.TAP()."
        )
    chunks = -(-(q**n) // max(1, sized(_CELLS, _MORE_CELLS) // width))
    size = -(-(q**n) // chunks)
    places = jnp.asarray([q**k for k in range(n)], jnp.int32)

    @jax.checkpoint
    def chunk(index: Array) -> Array:
        numbers = index * size + jnp.arange(size, dtype=jnp.int32)
        digits = jax.lax.rem(jax.lax.div(numbers[None], places[:, None]), jnp.int32(q))
        return jax.nn.logsumexp(_unless(numbers >= q**n, log_weights(digits)))

    return jax.nn.logsumexp(jax.lax.map(chunk, jnp.arange(chunks, dtype=jnp.int32)))
