"""The features of an Ising model and of a K-pairwise model.

The log-weight is Σᵢ θᵢxᵢ + Σ_{i<j} θᵢⱼxᵢxⱼ with x = s - m, where m holds the means of the data. The
vector θ lists the n fields and then the pairs. A K-pairwise model appends its potential, whose
features are the indicators of each number K of spins at +1.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ...._fixed_point.implicit import stop_gradient
from ...._models.k_pairwise import spin_model
from ...._sample.chains import Chains
from ...._support.arrays import inner, matmul, without_diagonal
from ....operators._counts import count_active, count_distribution
from ....units._clamp import Clamp
from ...data.conditionals import Conditionals
from ...data.moments import Moments, smoothed
from ...data.rows import Rows, Spins, centred
from .. import closed_forms
from ..estimate import Estimate, FitOptions, allowed
from .features import Cells, Effort, Features, Vector
from .search import learn

_ASSUMED_SAMPLES = 10_000


def pairwise(moments: Moments, options: FitOptions, rows: Spins | None) -> Estimate:
    """Fit an Ising model, until its means and pairs are within `tol` standard errors."""
    return learn(_Pairs(*_of_moments(moments, options)), rows)


def k_pairwise(moments: Moments, options: FitOptions, rows: Spins) -> Estimate:
    """Fit a K-pairwise model, until its means, pairs and P(K) are within `tol` standard errors."""
    centre, target, size, options = _of_moments(moments, options)
    pseudocount, uniform = options.pseudocount, count_distribution(jnp.zeros_like(centre))
    activity = (1 - pseudocount) * rows.activity() + pseudocount * uniform
    # In an incomplete row, any number of the missing spins could be +1, which gives a range.
    counts, is_counted = jnp.arange(len(activity)), rows.weights > 0
    is_expected = pseudocount * uniform * size >= 0.5
    fewest = jnp.min(jnp.sum(rows.cells > 0, axis=-1), where=is_counted, initial=len(centre))
    most = jnp.max(jnp.sum(rows.cells >= 0, axis=-1), where=is_counted, initial=0)
    fewest = jnp.min(counts, where=is_expected, initial=fewest)
    most = jnp.max(counts, where=is_expected, initial=most)
    target = jnp.concatenate([target, activity])
    return learn(_PairsAndCounts(centre, target, size, options, fewest, most), rows)


def _of_moments(moments: Moments, options: FitOptions) -> tuple[Array, Array, Array, FitOptions]:
    """Return the attributes of `_Pairs`. Only the target is differentiable in the moments."""
    centre = stop_gradient(moments.means)
    shift = moments.means - centre
    target = _vector(shift, moments.covariance + jnp.outer(shift, shift))
    size = _ASSUMED_SAMPLES if moments.n_samples is None else moments.n_samples
    return centre, target, jnp.asarray(size, centre.dtype), options


def _vector(singles: Array, pairs: Array) -> Vector:
    """Return a number for each spin, followed by the upper triangle of a matrix."""
    return jnp.concatenate([singles, pairs[np.triu_indices(len(singles), 1)]])


class _Pairs(Features):
    effort: ClassVar[Effort] = Effort(
        draws=32, thin=1, data_weight=0.5, solver_steps=20, reach=4, max_steps=150, takes_back=True
    )

    def split(self, vector: Vector) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
        """Return a vector's entries for the spins, and those for the pairs as a matrix."""
        n = len(self.centre)
        upper, places = np.triu_indices(n, 1), np.zeros((n, n), np.int32)
        places[upper] = n + np.arange(len(upper[0]))
        return vector[:n], without_diagonal(vector[places + places.T])

    def parts(self, theta: Vector) -> tuple[Array, Array, Array | None]:
        """Return the couplings, the fields and any potential, for spins that are not centred."""
        biases, couplings = self.split(theta)
        return couplings, biases - matmul(couplings, self.centre), None

    @property
    def free(self) -> Bool[Array, " features"]:
        return _vector(jnp.ones_like(self.centre, bool), self.options.mask)

    @property
    def independent_fields(self) -> Array:
        return jnp.arctanh(self.centre)

    def starts(self) -> tuple[Vector, Vector]:
        # Closed forms overshoot on real data, and chains that enter a spurious mode are slow to
        # leave it. So the starting couplings are a quarter of the TAP couplings.
        covariance = self.split(self.target)[1] + jnp.diag(1 - self.centre**2)
        pseudocount = jnp.asarray(0.01, self.centre.dtype)
        tap = closed_forms.tap(
            smoothed(Moments(self.centre, covariance), pseudocount), self.options
        )
        cautious = jnp.where(jnp.isfinite(tap.couplings), tap.couplings / 4, 0)
        given = allowed(self.options.start.couplings, self.options)
        biases = self.options.start.fields + matmul(given, self.centre)
        return _vector(self.independent_fields, cautious), _vector(biases, given)

    def penalty_slope(self, theta: Vector) -> Vector:
        return self.options.l2 * theta.at[: len(self.centre)].set(0)

    def chains(self, theta: Vector) -> Chains:
        model = spin_model(*self.parts(theta), 0 * theta[0])
        return Chains(model, Clamp(jnp.zeros_like(self.centre, bool), jnp.zeros_like(self.centre)))

    def conditionals(self, theta: Vector, rows: Rows) -> Conditionals:
        couplings, fields, potential = self.parts(theta)
        return rows.conditionals(couplings, fields, self.centre)._replace(potential=potential)

    def estimate(self, theta: Vector) -> Estimate:
        return Estimate(*self.parts(theta)[:2])

    def jumped(self, chains: Chains, columns: Array, key: PRNGKeyArray) -> Array:
        """Propose flipping all spins of each chain, to move between the modes of a ferromagnet."""
        gain = chains.model.coupled_log_weights(-columns)
        gain -= chains.model.coupled_log_weights(columns)
        turns = jax.random.uniform(key, gain.shape, gain.dtype) < jax.nn.sigmoid(gain)
        return jnp.where(turns[None], -columns, columns)

    def as_cells(self, columns: Array) -> Cells:
        return columns

    def encode(self, cells: Cells) -> Any:
        return centred(cells.T, self.centre).T

    def log_weights(self, theta: Vector, states: Any) -> Float[Array, " count"]:
        biases, couplings = self.split(theta)
        return jnp.sum(states * (matmul(couplings, states) / 2 + biases[:, None]), axis=0)

    def averages(self, states: Any, weights: Float[Array, " count"]) -> Vector:
        weighted = states * weights[None]
        return _vector(weighted.sum(axis=1), matmul(weighted, states.T))

    @property
    def uniform_averages(self) -> Vector:
        return _vector(-self.centre, jnp.outer(self.centre, self.centre))

    def variances(self, averages: Vector) -> Vector:
        # These follow from x² = v - 2mx.
        m, c = self.centre, self.split(averages)[1]
        v, reach = 1 - m**2, (1 + jnp.abs(m)) ** 2
        exact = _vector(v, jnp.outer(v, v) + 4 * jnp.outer(m, m) * c - c**2)
        once = _vector(reach**2, jnp.outer(reach, reach)) / self.size
        return jnp.maximum(exact, jnp.minimum(once, 1))

    def unobserved(self, rows: Rows, before: Array, after: Array) -> Vector:
        def products(first: Array, second: Array) -> Vector:
            x, y = (cells - self.centre[None, None] for cells in (first, second))
            chunks = dataclasses.replace(rows, cells=x * y)
            return chunks.total(lambda xy, weights: _Pairs.averages(self, xy.T, weights))

        return products(after, after) - products(before, after)

    def in_errors(self, differences: Vector, variances: Vector) -> Float[Array, ""]:
        """Return the largest RMS difference among three groups: means, pairs and any counts."""
        n, squares = len(self.centre), differences**2 * self.size / variances
        ends = [n, n * (n + 1) // 2]
        groups = zip(jnp.split(squares, ends), jnp.split(self.free, ends), strict=True)
        means = [jnp.sum(x, where=free) / jnp.maximum(free.sum(), 1) for x, free in groups]
        return jnp.sqrt(jnp.stack(means).max()).astype(squares.dtype)


class _PairsAndCounts(_Pairs):
    """The features of a K-pairwise model.

    The potential is fitted only for counts from `fewest` to `most`, the range in the data.
    """

    fewest: Array
    most: Array

    @property
    def counts(self) -> np.ndarray:
        """The possible numbers of spins at +1, from 0 to n."""
        return np.arange(len(self.centre) + 1)

    def of_counts(self, vector: Vector) -> Float[Array, " n+1"]:
        """Return a vector's entries for the counts."""
        return vector[-len(self.counts) :]

    def parts(self, theta: Vector) -> tuple[Array, Array, Array]:
        couplings, fields, _ = super().parts(theta)
        # Maximum likelihood gives zero probability to counts outside the range of the data. There
        # the potential falls faster than any flip can gain, so that no mode can form outside the
        # range, and chains return to it at once.
        nearest = jnp.clip(self.counts, self.fewest, self.most)
        beyond = (self.counts - nearest).astype(theta.dtype)
        outward = jnp.outer(jnp.sign(beyond), fields) + jnp.abs(couplings).sum(axis=1)[None]
        fall = stop_gradient(2 * outward.max(axis=1, initial=0)) + float(np.log(len(self.counts)))
        return couplings, fields, self.of_counts(theta)[nearest] - fall * jnp.abs(beyond)

    @property
    def free(self) -> Bool[Array, " features"]:
        in_range = (self.counts >= self.fewest) & (self.counts <= self.most)
        return jnp.concatenate([super().free, in_range])

    @property
    def has_all_pairs(self) -> Bool[Array, ""]:
        """A flag that no pair is masked, so the potential is able to mimic a uniform coupling."""
        return super().free.all()

    def starts(self) -> tuple[Vector, Vector]:
        cautious, given = super().starts()
        potential = self.options.start.potential
        return jnp.r_[cautious, jnp.zeros_like(potential)], jnp.r_[given, potential]

    def penalty_slope(self, theta: Vector) -> Vector:
        # The mean coupling is not penalised, as the unpenalised potential would absorb it anyway.
        n = len(self.centre)
        pairs = theta[n : -len(self.counts)]
        shared = jnp.where(self.has_all_pairs, pairs.sum() / max(len(pairs), 1), 0)
        return self.options.l2 * jnp.pad(pairs - shared, (n, len(self.counts)))

    def estimate(self, theta: Vector) -> Estimate:
        """Return the model, with the linear and quadratic parts of the potential removed.

        The linear part moves to the fields and the quadratic part to the couplings. This leaves the
        distribution unchanged, and makes the parameters unique. The parts come from a least-squares
        fit, in which each count is weighted by its frequency in the data.
        """
        couplings, fields, potential = self.parts(theta)
        weights = stop_gradient(
            jnp.where(self.of_counts(self.free), self.of_counts(self.target), 0)
        )
        weights /= weights.sum()

        def coefficient(values: Array, basis: Array) -> Array:
            norm = inner(weights, basis**2)
            return inner(weights, basis * values) / jnp.where(norm > 1e-6, norm, jnp.inf)

        total = jnp.asarray(2 * self.counts - len(fields), theta.dtype)  # the sum of the spins
        line = total - (mean := inner(weights, total))
        skew = coefficient(line**2, line)
        parabola = line**2 - skew * line - inner(weights, line**2)
        potential -= inner(weights, potential)
        slope = coefficient(potential, line)
        curvature = jnp.where(self.has_all_pairs, coefficient(potential, parabola), 0)
        return Estimate(
            without_diagonal(couplings + 2 * curvature),
            fields + slope - curvature * (2 * mean + skew),
            potential=potential - slope * line - curvature * parabola,
        )

    def encode(self, cells: Cells) -> Any:
        return super().encode(cells), count_active(cells)

    def log_weights(self, theta: Vector, states: Any) -> Float[Array, " count"]:
        return super().log_weights(theta, states[0]) + self.of_counts(theta)[states[1]]

    def averages(self, states: Any, weights: Float[Array, " count"]) -> Vector:
        activity = jax.ops.segment_sum(weights, states[1], len(self.counts))
        return jnp.concatenate([super().averages(states[0], weights), activity])

    @property
    def uniform_averages(self) -> Vector:
        return jnp.r_[super().uniform_averages, count_distribution(jnp.zeros_like(self.centre))]

    def variances(self, averages: Vector) -> Vector:
        p = self.of_counts(averages)
        return jnp.r_[super().variances(averages), jnp.maximum(p * (1 - p), 1 / self.size)]

    def unobserved(self, rows: Rows, before: Array, after: Array) -> Vector:
        first, second = (count_active(cells.T).T.ravel() for cells in (before, after))
        changed = jnp.where(first != second, rows.weights.ravel(), 0)
        of_counts = jax.ops.segment_sum(changed, second, len(self.counts))
        return jnp.concatenate([super().unobserved(rows, before, after), of_counts])
