"""The features of a Potts model.

The log-weight is Σᵢ θᵢ·xᵢ + Σ_{i<j} xᵢᵀθᵢⱼxⱼ, where xᵢ is the indicator of the state of column i,
minus the frequencies in the data. The vector θ lists the fields, and then a q × q block for each
pair. A state selects one entry of each block, so sums over states take q² times fewer operations
than products of indicators would.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...._fixed_point.implicit import stop_gradient
from ...._models.potts import Potts
from ...._sample.chains import Chains
from ...._support.arrays import inner
from ....units._clamp import NEVER, Clamp
from ...data.conditionals import Conditionals
from ...data.rows import Rows
from ...data.states import States, apply, log_where_possible
from ..estimate import Estimate, FitOptions
from .features import Cells, Effort, Features, Vector
from .search import learn

Singles = Float[Array, "n q"]
Blocks = Float[Array, "pairs q q"]

_RELATIVE_ERROR = 0.28  # With this relative error, the correlations have a Pearson r of 0.96.
_SLOPE_ERROR = 0.06  # A slope of the correlations this far from 1 counts as one standard error.
_DAMPING = 0.1  # At first, the step in the couplings is no longer than one over this.
_DAMPING_ROWS = 25  # One row moves a coupling by at most one over this per step.
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def potts(rows: States, frequencies: Array, options: FitOptions) -> Estimate:
    """Fit a Potts model, until frequencies and correlations are within `tol` standard errors."""
    pseudocount, (i, j) = options.pseudocount, np.triu_indices(len(frequencies), 1)
    centre = stop_gradient(rows.smoothed(frequencies, pseudocount))
    observed = _of_independent(frequencies - centre)
    observed += _vector(jnp.zeros_like(centre), rows.products(frequencies)[i, :, j])
    target = (1 - pseudocount) * observed + pseudocount * _of_independent(rows.uniform - centre)
    return learn(_States(centre, target, rows.weights.sum(), options, rows.uniform), rows)


def _of_independent(shift: Singles) -> Vector:
    """Return the averages for independent columns with the frequencies `centre + shift`."""
    return _vector(shift, _outer(shift, shift))


def _outer(first: Array, second: Array) -> Blocks:
    """Return `first[i, a] * second[j, b]` for each pair i < j."""
    i, j = np.triu_indices(len(first), 1)
    return first[i][:, :, None] * second[j][:, None]


def _vector(singles: Array, blocks: Array) -> Vector:
    return jnp.concatenate([singles.ravel(), blocks.ravel()])


class _States(Features):
    uniform: Singles  # the distribution that a pseudocount mixes in
    # Samples from a spurious mode would shorten the step that removes that mode, so the data gets
    # most of the weight in the Fisher matrix. Such a mode grows over many steps, so undoing the
    # last step would only lose the chains that have found it.
    effort: ClassVar[Effort] = Effort(
        draws=8, thin=2, data_weight=0.8, solver_steps=10, reach=8, max_steps=400, takes_back=False
    )

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the second column of each pair."""
        first, second = np.triu_indices(len(self.centre), 1)
        return first.astype(np.int32), second.astype(np.int32)

    @property
    def possible(self) -> Bool[Array, "n q"]:
        """A mask of the states that the model allows."""
        return self.centre > 0

    def split(self, vector: Vector) -> tuple[Singles, Blocks]:
        """Return a vector's entries for the columns, and those for the pairs."""
        n, q = self.centre.shape
        return vector[: n * q].reshape(n, q), vector[n * q :].reshape(n * (n - 1) // 2, q, q)

    def fields(self, theta: Vector) -> Singles:
        """Return the fields that act on indicators which are not centred."""
        (biases, blocks), (i, j) = self.split(theta), self.pairs
        on_first = jnp.sum(blocks * self.centre[j][:, None], axis=2)
        on_second = jnp.sum(blocks * self.centre[i][:, :, None], axis=1)
        return biases.at[i].add(-on_first).at[j].add(-on_second)

    def couplings(self, theta: Vector) -> Float[Array, "n q n q"]:
        """Return the blocks as the symmetric array of a `Potts` model."""
        (n, q), (i, j) = self.centre.shape, self.pairs
        upper = jnp.zeros_like(theta, shape=(n, n, q, q)).at[i, j].set(self.split(theta)[1])
        return upper.transpose(0, 2, 1, 3) + upper.transpose(1, 3, 0, 2)

    def gauged(self, theta: Vector) -> Vector:
        """Return the same model, with blocks whose rows and columns sum to zero.

        The entries of x sum to zero, so a constant in a row or a column of a block has no effect.
        """
        (biases, blocks), (i, j) = self.split(theta), self.pairs
        kept = self.possible.astype(theta.dtype)
        uniform = kept / kept.sum(axis=1, keepdims=True)
        blocks -= jnp.sum(blocks * uniform[j][:, None], axis=2, keepdims=True)
        blocks -= jnp.sum(blocks * uniform[i][:, :, None], axis=1, keepdims=True)
        return _vector(biases, blocks * _outer(kept, kept))

    @property
    def free(self) -> Bool[Array, " features"]:
        allowed = self.options.mask[self.pairs][:, None, None]
        return _vector(self.possible, allowed & _outer(self.possible, self.possible))

    @property
    def independent_fields(self) -> Array:
        return log_where_possible(self.centre)

    def starts(self) -> tuple[Vector, Vector]:
        given, (i, j) = self.options.start, self.pairs
        blocks = given.couplings[i, :, j]
        biases = given.finite_fields + apply(given.couplings, self.centre)
        return _vector(self.independent_fields, jnp.zeros_like(blocks)), _vector(biases, blocks)

    def penalty_slope(self, theta: Vector) -> Vector:
        return self.options.l2 * self.gauged(theta).at[: self.centre.size].set(0)

    def chains(self, theta: Vector) -> Chains:
        model = Potts.of_arrays(self.couplings(theta), self.fields(theta), 0 * theta[0])
        return Chains(model, Clamp(~self.possible, jnp.zeros_like(self.centre)))

    def conditionals(self, theta: Vector, rows: Rows) -> Conditionals:
        fields = jnp.where(self.possible, self.fields(theta), NEVER)
        return rows.conditionals(self.couplings(theta), fields, self.centre)

    def estimate(self, theta: Vector) -> Estimate:
        theta = self.gauged(theta)
        return Estimate(self.couplings(theta), self.fields(theta))

    def ridge(self, slope: Vector, variances: Vector) -> Vector:
        """Return the ridge, plus a damping term that is the same for all couplings.

        The damping makes the couplings of rare states move slowly. Without it, a few sequences with
        runs of alignment gaps would couple those gaps so quickly that a sequence with all the runs
        became the most likely one, long before any chain had found it. The damping shrinks with the
        remaining error, because the rare states account for most of the error near the end. But it
        stays large compared with the weight of a single row.
        """
        error = jnp.linalg.norm(slope)
        fraction_left = error / jnp.maximum(jnp.linalg.norm(self.target), error + 1e-30)
        damping = jnp.full_like(slope, _DAMPING * error * fraction_left + _DAMPING_ROWS / self.size)
        return super().ridge(slope, variances) + damping.at[: self.centre.size].set(0)

    def as_cells(self, columns: Array) -> Cells:
        codes = np.arange(1, columns.shape[1] + 1, dtype=columns.dtype)
        return jnp.sum(columns * codes[None, :, None], axis=1)

    def encode(self, cells: Cells) -> Int[Array, "n count"]:
        # Missing values reach only the Fisher matrix. They get their column's most common state.
        commonest = self.centre.argmax(axis=1, keepdims=True)
        return jnp.where(cells > 0, cells - 1, commonest).astype(np.int32)

    def log_weights(self, theta: Vector, states: Any) -> Float[Array, " count"]:
        q = self.centre.shape[1]

        def add_pair(total: Array, pair: tuple[Array, Any, Any]) -> tuple[Array, None]:
            block, i, j = pair
            return total + block.ravel().at[q * states[i] + states[j]].get(**_IN_BOUNDS), None

        from_fields = jnp.take_along_axis(self.fields(theta), states, axis=1).sum(axis=0)
        return jax.lax.scan(add_pair, from_fields, (self.split(theta)[1], *self.pairs))[0]

    def averages(self, states: Any, weights: Float[Array, " count"]) -> Vector:
        p, q = self.centre, self.centre.shape[1]

        def histogram(indices: Array, size: int) -> Array:
            return jnp.zeros_like(weights, shape=size).at[indices].add(weights, **_IN_BOUNDS)

        def of_pair(pair: tuple[Any, Any]) -> Array:
            return histogram(q * states[pair[0]] + states[pair[1]], q * q).reshape(q, q)

        singles = jax.lax.map(lambda column: histogram(column, q), states)
        shift = singles - weights.sum() * p
        blocks = jax.lax.map(of_pair, self.pairs) - _outer(shift, p) - _outer(p, singles)
        return _vector(shift, blocks)

    @property
    def uniform_averages(self) -> Vector:
        return _of_independent(self.uniform - self.centre)

    def variances(self, averages: Vector) -> Vector:
        # These follow from x² = v + (1 - 2p)x.
        p, c = self.centre, self.split(averages)[1]
        v, skew = p * (1 - p), 1 - 2 * p
        exact = _vector(v, _outer(v, v) + _outer(skew, skew) * c - c**2)
        return jnp.maximum(exact, jnp.minimum(1 / self.size, 1 / 16))

    def unobserved(self, rows: Rows, before: Array, after: Array) -> Vector:
        # This assumes that a missing value is independent of the rest of its row.
        missing = 1 - rows.overlaps() / rows.weights.sum()
        singles, blocks = self.split(self.variances(self.target))
        of_pairs = missing[self.pairs][:, None, None] * blocks
        return _vector(missing.diagonal()[:, None] * singles, of_pairs)

    def in_errors(self, differences: Vector, variances: Vector) -> Float[Array, ""]:
        """Return the RMS difference in standard errors, or the error of the slope if larger.

        The squares are pooled before they are divided. Most entries belong to rare states, so a
        mean of the individual ratios would be insensitive to the strong correlations. With few
        rows, one standard error is a large part of the correlations themselves, so the allowed
        difference shrinks to as little as half a standard error.
        """
        noise = jnp.sum(variances, where=self.free) / self.size
        wanted = jnp.where(self.free, self.target, 0).at[: self.centre.size].set(0)
        signal = inner(wanted, wanted)
        allowed = jnp.clip(_RELATIVE_ERROR**2 * signal, noise / 4, noise)
        pooled = jnp.sqrt(jnp.sum(differences**2, where=self.free) / allowed)
        slope = inner(differences, wanted) / jnp.maximum(signal, noise)
        return jnp.maximum(pooled, jnp.abs(slope) / _SLOPE_ERROR)
