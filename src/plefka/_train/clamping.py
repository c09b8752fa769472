"""Clamping a model's visible units to each of many patterns.

Clamped units add a constant to the log-weight, and a field to each free unit that they are coupled
to. What is left is a smaller model of the free units alone. An RBM's hidden units are then
independent (`hidden_fields`), and dense spins are a smaller dense network (`free_network`). Other
operators cannot drop units, so the clamped ones stay in the model under a mask (`pattern_clamps`).
`solve_clamped` chooses between these forms, and the estimators use the same functions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._free_energy.base import AbstractFreeEnergy
from .._models.ising import Ising
from .._models.model import AbstractModel
from .._sample.chains import is_dense_ising
from .._solve.response import covariance
from .._solve.solve import solve
from .._support.arrays import aligned, matmul, once
from .._support.batch_last import product
from .._support.device import sized
from ..units._clamp import Clamp


class Measurement(NamedTuple):
    """The result of measuring a model with its visible units clamped, with a row for each pattern.

    Attributes:
        potential: A function of the model, such as log Z, whose gradients with respect to the
            couplings and the fields are the statistics ⟨sᵢsⱼ⟩ and ⟨sᵢ⟩.
        means: The means of all the units.
        solved: False where a solve failed.
        covariances: The covariances among the free units. It is None unless they were requested and
            the free units are coupled to each other.
    """

    potential: Float[Array, " patterns"]
    means: Float[Array, "patterns n *d"]
    solved: Bool[Array, " patterns"]
    covariances: Any = None


class FreeNetwork(NamedTuple):
    """The dense network of the unclamped spins, in update order: hidden units, then outputs."""

    couplings: Float[Array, "free free *batch"]
    fields: Float[Array, "free patterns *batch"]  # including the fields from the clamped spins


def patterns_at_once() -> int:
    """Return the largest number of patterns to solve in one batch."""
    return sized(256, 4096)


def is_restricted(model: AbstractModel) -> bool:
    """Return whether the model is an RBM: two layers of scalar units."""
    return len(model.operator.stored_layers) == 1 and model.fields.ndim == 1


def pattern_clamps(model: AbstractModel, patterns: Array) -> Clamp:
    """Return a clamp of the visible units for each row of `patterns`, stacked on a first axis."""
    values, is_visible = _among_all_units(model, patterns), np.zeros(len(model.fields), bool)
    is_visible[model.visible_units(patterns.shape[1])] = True
    mask = aligned(jnp.asarray(is_visible)[None], values)
    return Clamp(jnp.broadcast_to(mask, values.shape), values)


def hidden_fields(model: AbstractModel, patterns: Array) -> Float[Array, "patterns hidden"]:
    """Return the local fields of the second layer, with the first layer clamped to each pattern."""
    weights = model.operator.stored_layers[0]
    return matmul(patterns, weights) + model.fields[None, len(weights) : sum(weights.shape)]


def sum_out_hidden(model: AbstractModel, patterns: Array, beta: Array) -> Measurement:
    """Return the exact means of an RBM for each pattern, and log Z without the offset."""
    units, width = model.units, patterns.shape[1]
    # Parameters may differ between units, so the units' methods are called for all of them.
    local = jnp.pad(beta * hidden_fields(model, patterns), [(0, 0), (width, 0)])
    log_partitions = jax.vmap(units.log_partitions_at, (0, None))(local, beta)[:, width:]
    means = jax.vmap(units.means_at, (0, None))(local, beta)[:, width:]
    constant = beta * matmul(patterns, model.fields[:width]) + _base_terms(model, patterns, beta)
    log_z = constant + log_partitions.sum(axis=1)
    return Measurement(log_z, jnp.hstack([patterns, means]), jnp.ones(len(patterns), bool))


def free_network(couplings: Array, fields: Array, columns: Array, n_visible: int) -> FreeNetwork:
    """Return the network of dense spins that is left once the first ones are clamped.

    `columns` has a column for each pattern. The free spins before `n_visible` are outputs, and go
    last. Every array may end in the batch axes that `batch_last` adds.
    """
    n_clamped = len(columns)

    def free(array: Array, axis: int = 0) -> Array:
        ends = (n_visible, len(fields)), (n_clamped, n_visible)
        return jnp.concatenate([jax.lax.slice_in_dim(array, *x, axis=axis) for x in ends], axis)

    # Without `once`, XLA would fuse the concatenation of the fields into the product, and would
    # then fail to vectorise the product.
    rows, local = free(couplings), once(free(fields))[:, None]
    local = jnp.broadcast_to(local, (len(rows), columns.shape[1], *fields.shape[1:]))
    if n_clamped:
        local += product(rows[:, :n_clamped], columns)
    return FreeNetwork(free(rows, axis=1), local)


def solve_clamped(
    model: AbstractModel,
    patterns: Array,
    free_energy: AbstractFreeEnergy,
    temperature: Array,
    *,
    covariances: bool = False,
) -> Measurement:
    """Solve the model with its visible units clamped to each row. The potential is log Z."""
    model, beta = model.with_valid_tangents(), 1 / temperature
    n, width = len(model.fields), patterns.shape[1]

    def solve_one(model: AbstractModel, clamp: Clamp | None = None) -> Measurement:
        found = solve(model, free_energy, temperature=temperature, clamp=clamp)
        free = slice(width - n, None)
        matrix = covariance(model, found)[free, free] if covariances else None
        return Measurement(found.log_z, found.means, found.converged, matrix)

    def for_each_pattern(function: Any, rows: Any) -> Measurement:
        return jax.lax.map(function, rows, batch_size=patterns_at_once())

    if width == n:
        return Measurement(
            _constant(model, patterns, beta), patterns, jnp.ones(len(patterns), bool)
        )
    if is_restricted(model) and width == len(model.operator.stored_layers[0]):
        exact = sum_out_hidden(model, patterns, beta)
        return exact._replace(potential=exact.potential + beta * model.offset)
    if is_dense_ising(model):  # then an exact sum is limited only by the number of free spins
        couplings, fields = free_network(model.as_matrix(), model.fields, patterns.T, width)
        rest = for_each_pattern(lambda row: solve_one(Ising(couplings, row)), fields.T)
        log_z = _constant(model, patterns, beta) + rest.potential
        return rest._replace(potential=log_z, means=jnp.hstack([patterns, rest.means]))
    return for_each_pattern(lambda clamp: solve_one(model, clamp), pattern_clamps(model, patterns))


def _constant(model: AbstractModel, patterns: Array, beta: Array) -> Float[Array, " patterns"]:
    """Return beta times the terms of the log-weight that involve no free unit."""
    columns = jnp.moveaxis(_among_all_units(model, patterns), 0, -1)
    return beta * model.coupled_log_weights(columns) + _base_terms(model, patterns, beta)


def _base_terms(model: AbstractModel, patterns: Array, beta: Array) -> Float[Array, " patterns"]:
    """Return beta times the log-weight of the clamped units' base measure."""
    columns = jnp.moveaxis(_among_all_units(model, patterns), 0, -1)
    visible = model.visible_units(patterns.shape[1])
    return model.units.base_log_weights(columns, beta)[visible].sum(axis=0)


def _among_all_units(model: AbstractModel, patterns: Array) -> Float[Array, "patterns n *d"]:
    """Pad the patterns to the size of the model, with zeros at the units that are not visible."""
    visible = model.visible_units(patterns.shape[1])
    padding = (visible.start, len(model.fields) - visible.stop)
    return jnp.pad(patterns, [(0, 0), padding] + [(0, 0)] * (patterns.ndim - 2))
