"""The base class of all units, with one required method and defaults derived from that method."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._fixed_point.implicit import stop_gradient
from .._support.arrays import aligned, by_unit, concrete, epsilon, peak
from .._support.noise import Seed, unit_noise
from .._support.options import in_command
from .._support.overrides import drop_inherited, public_members
from . import _checks, _inverse
from ._clamp import NEVER, Clamp
from ._covariance_root import CovarianceRoot, blocks_of
from ._table import StateTable

# An update takes the local fields of some units, whose last axis runs over the Markov chains, and
# the indices of those units. It returns their new states or means.
Update = Callable[[Array, Any], Array]

# Each capability that an algorithm may need is provided by any one of these sets of optional
# members ("extras") of the units.
_WAYS = {
    "log_weight": [{"log_weight"}],
    "states": [{"log_weight", "states"}],
    "sample": [{"log_weight", way} for way in ("states", "sample", "from_noise")],
    "tilted_log_partition": [{"log_weight", "states"}, {"tilted_log_partition"}],
    "tilted_from_noise": [{"log_weight", way} for way in ("states", "tilted_from_noise")],
}
_EXTRAS = {extra for ways in _WAYS.values() for way in ways for extra in way}
# Error messages describe each capability, and list the members that would provide it.
_MISSING = {
    "log_weight": ("the log-weight of a state", "`log_weight`"),
    "states": ("a finite list of states", "`states` and `log_weight`"),
    "sample": ("a way to draw a state", "`log_weight` and either `sample` or `states`"),
    "tilted_log_partition": (
        "a log partition function with a quadratic term",
        "`tilted_log_partition` (or both `states` and `log_weight`)",
    ),
    "tilted_from_noise": (
        "a way to draw a state with a self-coupling",
        "`log_weight` and either `tilted_from_noise` or `states`",
    ),
}


class Hint(eqx.Module):
    """Information about a set of means that a solver passes to the units, to save work.

    Attributes:
        clamped: The mask of the clamped entries, or None. A clamped unit has zero variance, but its
            mean alone does not show that it is clamped.
        fields: Local fields that give approximately these means, or None. The search for the exact
            fields starts from them.
        is_exact: Whether `fields` give exactly these means, so that no search is needed.
    """

    clamped: Any = None
    fields: Any = None
    is_exact: bool = eqx.field(static=True, default=False)

    def mask(self, means: Array) -> Array:
        """Return a boolean array that is True at the clamped entries of `means`."""
        return jnp.zeros_like(means, bool) if self.clamped is None else self.clamped


NO_HINT = Hint()


def _traced_once(method: Callable) -> Any:
    """Cache the trace of a method that a solve calls dozens of times with the same shapes."""
    jitted = eqx.filter_jit(method)
    return functools.wraps(method)(lambda *arguments: jitted(*arguments))


class AbstractUnits(eqx.Module):
    """The base class of all units. A unit is one random variable s of a model.

    To define custom units, subclass this class and implement `log_partition`. A unit has a *base
    measure*, which weights its states before any field or coupling acts. We write b(s) for the
    log-weight of the base measure.

    A unit is a scalar if the model's fields have shape `(n,)`, and a vector if they have shape
    `(n, d)`. Array attributes of the subclass are parameters, which can be differentiated, batched
    and trained. If a parameter has a value for each unit, your methods are called with all n units
    at once, and must broadcast.

    `Weiss` and `TAP` need only `log_partition`. Other algorithms need some of the following
    optional members, and raise an error that names any that are missing.

    - `log_weight(state, beta)` returns b(s)/T. Clamping needs it. Unless you also define `states`,
      it must return -inf for a value that is not a valid state.
    - `states` is an array of all k states, of shape `(k,)` or `(k, d)`. Together with `log_weight`,
      it enables `Exact`, `Bethe` and sampling.
    - `sample(key, field, beta)` draws the state of one unit in the given field. Together with
      `log_weight`, it enables sampling.
    - `from_noise(fields, noise, indices, beta)` is a faster way to sample scalar units. It turns
      noise that is uniform on (-1, 1) into states. `fields` and `noise` have a row for each unit in
      `indices`, and a column for each Markov chain.
    - `tilted_log_partition(field, precision, beta)` is `log_partition` for a scalar unit whose
      log-weight has the additional term -precision·s²/2. The precision is already divided by T, and
      may be negative. If the integral then diverges, return NaN or infinity. It enables
      `AdaptiveTAP` and self-couplings for units without `states`.
    - `tilted_from_noise(fields, precisions, noise, indices, beta)` is `from_noise` with the same
      additional term. It enables sampling for self-coupled units without `states`.

    All other methods have defaults that are derived from these members, and you can override them
    with closed forms. They act on all n units at once, and share these conventions:

    - `beta` is the inverse temperature 1/T, and local fields are already divided by T.
    - `like` is an array with the shape and dtype of the fields. Its values are not used.
    - `columns` is a batch of states. Each state has the shape of the means, and the batch axis
      comes last.

    A subclass that overrides its parent's `log_partition`, `log_weight`, `states` or `sample` does
    not inherit the parent's closed forms, because they may no longer be correct.

    Attributes:
        failed_state: The value that is returned in place of a state that could not be drawn.
        means_rule: A description of valid means, for the error message about invalid means.

    Examples:
        Spin-1 units, whose states are -1, 0 and 1, with b(s) = -cost·s²:

        >>> class SpinOne(pf.units.AbstractUnits):
        ...     cost: jax.Array
        ...     def log_partition(self, field, beta):
        ...         return jnp.log1p(2 * jnp.exp(-beta * self.cost) * jnp.cosh(field))
        >>> operator = pf.operators.Dense([[0.0, 0.5], [0.5, 0.0]])
        >>> model = pf.Model(SpinOne(cost=1.0), operator, jnp.array([0.5, 0.0]))
        >>> means = pf.solve(model, pf.Weiss()).means
        >>> print(f"{means[0]:.2f} {means[1]:.2f}")
        0.22 0.05
    """

    failed_state: ClassVar[float] = jnp.nan
    means_rule: ClassVar[str] = "means that the units can have"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        closed_forms = {*public_members(AbstractUnits), "from_noise"}
        closed_forms -= {"log_partition", "check_shape"}
        drop_inherited(cls, AbstractUnits, "log_partition", {*closed_forms, *_EXTRAS})
        for defining in ("log_weight", "states", "sample"):
            drop_inherited(cls, AbstractUnits, defining, closed_forms)

    @abc.abstractmethod
    def log_partition(self, field: Float[Array, "*d"], beta: Float[Array, ""]) -> Float[Array, ""]:
        """Return the log partition function of one unit: log Σₛ exp(field·s + beta·b(s)).

        Args:
            field: The local field on the unit, already divided by T.
            beta: The inverse temperature 1/T, which multiplies the log-weight b(s) of the base
                measure.
        """

    def offers(self, extra: str) -> bool:
        """Return whether the units have the optional member named `extra`, or a substitute.

        For example, `states` can substitute for `sample`. Except for `tilted_log_partition`, a
        member counts only if the units also define `log_weight`.
        """
        present = {name for name in _EXTRAS if inspect.getattr_static(self, name, None) is not None}
        return any(way <= present for way in _WAYS.get(extra, [{"log_weight", extra}]))

    def require(self, extra: str, user: str) -> None:
        """Raise `ValueError` unless the units have an optional member, or a substitute for it.

        The test is that of `offers`. For example, `states` can substitute for `sample`.

        Args:
            extra: The name of the optional member, such as `"states"`.
            user: The name of the algorithm that needs it, for the error message.
        """
        if not self.offers(extra):
            need, definitions = _MISSING[extra]
            problem = f"{user} needs {need}, which {type(self).__name__} units do not have."
            if in_command():
                raise ValueError(problem)
            raise ValueError(
                f"{problem} Define {definitions} on the units, or use solve with Weiss or TAP, "
                "which need only log_partition."
            )

    # From local fields to moments.

    @_traced_once
    def log_partitions_at(self, fields: Array, beta: Array) -> Float[Array, " n"]:
        """Return each unit's `log_partition` in the local `fields`, with `beta` = 1/T."""
        return self._for_each_unit(self.log_partition, fields, beta)

    @_traced_once
    def means_at(self, fields: Array, beta: Array) -> Array:
        """Return the means of the units in the local `fields`, with `beta` = 1/T.

        The means are the gradient of `log_partition` with respect to the field.
        """
        if (table := self.state_table(fields, beta)) is not None:
            return table.means(fields)
        total, pull = jax.vjp(lambda x: self.log_partitions_at(x, beta), fields)
        (slopes,) = pull(jnp.ones_like(total))
        # Just before cosh(x) overflows, autodiff flushes the slope of log(cosh x) to zero. The
        # tangent then lies above the function at zero field, which is impossible for a convex
        # function. Detect that case, and return NaN rather than a wrong mean.
        at_zero = self.log_partitions_at(jnp.zeros_like(fields), beta)
        excess = total - _sum_by_unit(fields * slopes) - at_zero
        return jnp.where(aligned(excess > 1 + jnp.abs(total) / 100, fields), jnp.nan, slopes)

    def deviations_at(self, fields: Array, beta: Array) -> Array:
        """Return the standard deviations of the units in the local `fields`, with `beta` = 1/T."""
        blocks = self._covariances_at(fields, beta)
        variances = blocks if fields.ndim == 1 else jnp.diagonal(blocks, 0, 1, 2)
        return jnp.where(variances <= 0, 0, jnp.sqrt(jnp.where(variances <= 0, 1, variances)))

    def entropies_at(self, fields: Array, beta: Array, clamp: Clamp) -> Array:
        """Return the terms of the entropy of independent units, in the shape of the means.

        The units are in the local `fields`, and are restricted by `clamp`. The terms sum to the
        entropy plus ⟨beta·b(s)⟩, where b(s) is the log-weight of the base measure and `beta` is
        1/T.
        """
        total = self.clamped_log_partitions(fields, beta, clamp)
        means = clamp.impose(self.means_at(fields, beta))
        return aligned(total, fields) / fields[0].size - fields * means

    def clamped_log_partitions(self, fields: Array, beta: Array, clamp: Clamp) -> Array:
        """Return each unit's `log_partition`, summed over only the states that obey `clamp`.

        `fields` are the local fields, and `beta` is 1/T.
        """
        clamped = _sum_by_unit(clamp.values * fields)
        if self.offers("log_weight"):  # Units without it cannot be clamped.
            clamped += self.base_log_weights(clamp.values[..., None], beta)[:, 0]
        free = self.log_partitions_at(self.restrict(fields, clamp), beta)
        return jnp.where(by_unit(clamp.mask), clamped, free)

    def covariance_root(self, fields: Array, beta: Array, clamp: Clamp) -> CovarianceRoot:
        """Return a square root of the covariance matrix of independent units.

        The units are in the local `fields`, with `beta` = 1/T. The root is zero at the entries that
        `clamp` fixes.
        """
        deviations = clamp.free(self.deviations_at(fields, beta))
        if fields.ndim == 1:
            return CovarianceRoot(deviations)
        return CovarianceRoot.of_blocks(deviations, self._covariances_at(fields, beta))

    def project(self, direction: Array, y: Array) -> Array:
        """Remove the component along `direction` from `y`, for units whose means have a fixed sum.

        Categorical units are an example, because their probabilities sum to 1. `direction` has the
        shape of the means, and must have length 1 or 0 for each unit. The default returns `y`
        unchanged.
        """
        return y

    def tail_variances(self, like: Array, beta: Array) -> Array | None:
        """Return the limit of each unit's variance in an infinitely strong field, or None.

        If the limit is positive, as for Gaussian units, strong couplings can make Z infinite. The
        library therefore uses the limit to test whether the model can be normalised. The default of
        None skips that test. `like` has the shape and dtype of the fields, and `beta` is 1/T.
        """
        return None

    # From means to fields and moments.

    @_traced_once
    def fields_for(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return finite local fields that give these `means`. This is the inverse of `means_at`.

        `beta` is 1/T. Entries that `hint` marks as clamped get a field of zero.
        """
        found, floor = self._search(means, beta, hint), self._variance_floor(means)
        return _inverse.differentiable(lambda x: self._gap(x, means, beta, hint), found, floor)

    def entropy_of(self, means: Array, beta: Array, hint: Hint) -> Float[Array, ""]:
        """Return the total entropy of independent units with these `means`, plus ⟨beta·b(s)⟩.

        This is the Legendre transform of `log_partition`. Here b(s) is the log-weight of the base
        measure, `beta` is 1/T, and `hint` marks the clamped entries.
        """
        fields = self.fields_for(means, beta, hint)
        total = self.clamped_log_partitions(fields, beta, self.saturated(means, hint)).sum()
        return total - jnp.sum(fields * means)

    def variances_of(self, means: Array, beta: Array, hint: Hint) -> Float[Array, " n *d_d"]:
        """Return the variances of units with these `means`, or covariances for vector units.

        `beta` is 1/T. Entries that `hint` marks as clamped have zero variance.
        """
        blocks = self._covariances_at(self.fields_for(means, beta, hint), beta)
        return jnp.where(aligned(hint.mask(means), blocks), 0, blocks)

    def cumulants_of(self, means: Array, beta: Array, hint: Hint, order: int) -> list[Array]:
        """Return the cumulants of scalar units with these `means`, up to the given `order`.

        The result is the list `[v, κ₃/v, ..., κ_order/v]`, where v is the variance. `beta` is 1/T,
        and `hint` marks the clamped entries.
        """
        fields, table = self.fields_for(means, beta, hint), self.state_table(means, beta)
        if table is not None:
            found = table.cumulants(fields, order)
        else:
            derivatives = [lambda x: self.means_at(x, beta)]
            for _ in range(1, order):
                derivatives.append(jax.grad(lambda x, last=derivatives[-1]: last(x).sum()))
            found = [derivative(fields) for derivative in derivatives[1:]]
        v, *higher = (jnp.where(hint.mask(means), 0, x) for x in found)
        return [v, *(x / jnp.maximum(v, self._variance_floor(means)) for x in higher)]

    @_traced_once
    def are_means(self, means: Any, beta: Array) -> Any:
        """Return for each unit whether its `means` are attainable, with `beta` = 1/T."""
        means = jnp.asarray(means, beta.dtype)
        if means.ndim == 1 and (table := self.state_table(means, beta)) is not None:
            gap = table.distance_outside(means)
        else:
            gap = self._gap(self._search(means, beta, NO_HINT), means, beta, NO_HINT)
        return _inverse.lengths(gap) < epsilon(means.dtype) ** 0.5 * (1 + _inverse.lengths(means))

    def saturated(self, means: Array, hint: Hint) -> Clamp:
        """Return a `Clamp` of the entries of `means` that no finite field can produce.

        By default these are the entries that `hint` marks as clamped.
        """
        mask = hint.mask(means)
        return Clamp(mask, jnp.where(mask, means, 0))

    def scale_of(self, means: Array) -> Any:
        """Return the scale by which a change of the `means` is divided to give the residual."""
        return jnp.maximum(peak(means), 1)

    # States.

    @_traced_once
    def base_log_weights(self, columns: Array, beta: Array) -> Float[Array, "n count"]:
        """Return `log_weight` for each unit in each state of `columns`, with `beta` = 1/T.

        `columns` is a batch of states, with the batch axis last.
        """
        log_weight = self.log_weight  # type: ignore[attr-defined]
        return jax.vmap(lambda x: self._for_each_unit(log_weight, x, beta), -1, -1)(columns)

    def state_table(self, like: Any, beta: Array, part: slice = slice(None)) -> StateTable | None:
        """Return a table of the states and their log-weights, or None if `states` is undefined.

        Args:
            like: An array with the shape and dtype of the fields.
            beta: The inverse temperature 1/T.
            part: The slice of the units to include. All are included by default.
        """
        if not self.offers("states"):
            return None
        listed = jnp.asarray(self.states, like.dtype)  # type: ignore[attr-defined]
        states = jnp.broadcast_to(listed, (like.shape[0], *listed.shape))
        weights = self.base_log_weights(jnp.moveaxis(states, 1, -1), beta)
        return StateTable(states, jnp.where(weights <= NEVER / 2, NEVER, weights)).of(part)

    @_traced_once
    def are_states(self, columns: Array) -> Bool[Array, "n count"]:
        """Return for each unit and each state in `columns` whether the unit can take that value.

        `columns` is a batch of states, with the batch axis last.
        """
        one: Any = np.ones((), columns.dtype)
        if (table := self.state_table(columns, one)) is None:
            return self.base_log_weights(columns, one) > NEVER / 2
        same = jnp.isclose(columns, table.pick(table.nearest(columns)), 1e-6, 1e-6)
        return same.reshape(len(same), -1, same.shape[-1]).all(axis=1)

    def state_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one state as users see it, for fields of the given `shape`."""
        return shape

    def as_columns(self, states: Any, like: Array, name: str) -> Array:
        """Check the states that a user passed, and return them with the batch axis last.

        An invalid value raises `ValueError`, or becomes NaN if it is traced.

        Args:
            states: States of all the units, or of only the first units.
            like: An array with the shape and dtype of the fields.
            name: The name of the user's argument, for error messages.
        """
        return _checks.as_columns(self, states, like, name)

    def as_states(self, columns: Array) -> Array:
        """Convert `columns` of states to the form that users see, with one state per row.

        `columns` is a batch of states, with the batch axis last.
        """
        return jnp.moveaxis(columns, -1, 0)

    # Clamps.

    def as_clamp(self, mask: Any, values: Any, fields: Array) -> Clamp:
        """Check the clamp that a user passed, and return it as a `Clamp`.

        Args:
            mask: True at each clamped unit, of shape `(n,)`.
            values: The states that the clamped units take.
            fields: The fields of the model.
        """
        return _checks.as_clamp(self, mask, values, fields)

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        """Return for each unit whether at least one of its states obeys `clamp`."""
        free = by_unit(~clamp.mask)
        if not self.offers("log_weight"):
            return free
        return free | self.are_states(clamp.values[..., None])[:, 0]

    def restrict(self, fields: Array, clamp: Clamp) -> Array:
        """Return the local `fields`, adjusted for units that `clamp` fixes only in part.

        For example, a categorical unit may have some of its states ruled out. The default returns
        `fields` unchanged.
        """
        return fields

    def clamp_from_fields(self, fields: Array) -> Clamp:
        """Return the `Clamp` that the infinite entries of `fields` imply.

        By default an infinite field is invalid. The clamp then has the value NaN at that entry, so
        that it fails the validity check.
        """
        mask = jnp.isinf(fields)
        return Clamp(mask, jnp.where(mask, jnp.nan, jnp.zeros_like(fields)))

    def clamping_fields(self, values: Array) -> Array:
        """Return the local fields that would clamp the units to `values`, or NaN if none would."""
        if are_spins(self):
            return jnp.copysign(jnp.inf, values).astype(values.dtype)
        return jnp.full_like(values, jnp.nan)

    # The updates that a sweep over the units applies.

    def mean_update(self, like: Any, beta: Array) -> Update:
        """Return a function `update(fields, indices)` that gives means in given local fields.

        Mean-field sweeps call it to update the units at `indices`. `like` has the shape and dtype
        of the fields, and `beta` is 1/T.
        """
        means = jax.vmap(lambda fields: self.means_at(fields, beta), -1, -1)
        return _through_all_units(means, like) if self._varies(like) else lambda x, _: means(x)

    def heat_bath_update(self, like: Any, beta: Array, seed: Seed) -> Update:
        """Return a function `update(fields, indices)` that samples the units at `indices`.

        Args:
            like: An array with the shape and dtype of the fields.
            beta: The inverse temperature 1/T.
            seed: The random seed of this sweep.
        """
        if from_noise := getattr(self, "from_noise", None):
            return lambda x, at: from_noise(x, unit_noise(seed, at, x.shape[1], x.dtype), at, beta)
        if (table := self.state_table(like, beta)) is not None:
            return lambda fields, indices: table.draw(fields, indices, seed)
        key = jax.random.wrap_key_data(jnp.stack(seed), impl="threefry2x32")

        def draw(field: Array, number: Array) -> Array:
            subkey = jax.random.fold_in(key, number)
            return jnp.asarray(self.sample(subkey, field, beta), field.dtype)  # type: ignore[attr-defined]

        each = jax.vmap(draw, (-1, 0), -1)
        if self._varies(like):
            return _through_all_units(lambda x: each(x, jnp.arange(x.shape[-1])), like)

        def update(fields: Array, indices: Array) -> Array:
            chains = jnp.arange(fields.shape[-1])
            return jax.vmap(each)(fields, indices.astype(int)[:, None] * len(chains) + chains[None])

        return update

    def greedy_update(self, like: Any, beta: Array, present: Array, margin: Array) -> Update:
        """Return a function `update(fields, indices)` that gives the most probable states.

        Args:
            like: An array with the shape and dtype of the fields.
            beta: The inverse temperature 1/T.
            present: The current states. A unit keeps its current state in a tie, so that it cannot
                flip back and forth for ever.
            margin: A bound on the rounding error of each local field. Differences within this
                margin count as ties.
        """
        self.require("states", "Relaxing to a local energy minimum")
        table: Any = self.state_table(like, beta)
        return table.greedy_update(present, margin)

    # Checks.

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` if these units cannot have fields of the given `shape`."""

    def check_fields(self, fields: Array) -> None:
        """Raise `ValueError` if the concrete `fields` or the units' parameters are invalid.

        By default this also checks that `log_partition` agrees with the sum over `states`, and with
        `tilted_log_partition`.
        """
        _checks.check_fields(self, fields)
        _checks.check_tilt(self, fields)

    @_traced_once
    def are_valid(self, fields: Array) -> Bool[Array, " n"]:
        """Return for each unit whether its `fields` and parameters are valid.

        Unlike `check_fields`, this works on traced values.
        """
        at_zero = self.log_partitions_at(jnp.zeros_like(fields), np.ones((), fields.dtype))
        valid = jnp.isfinite(at_zero) & by_unit(jnp.isfinite(fields))
        for array in jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array)):
            valid &= jnp.all(jnp.isfinite(array))
        return valid

    def _for_each_unit(self, method: Callable, x: Array, *rest: Array) -> Array:
        """Apply a method for one unit to all units. The last entry of `rest` must be beta."""
        each = method if self._varies(x) else jax.vmap(method, (*[0] * len(rest), None))
        return jnp.asarray(each(x, *rest), x.dtype)

    def _varies(self, like: Any) -> bool:
        """Return whether the parameters have a separate value for each unit."""
        field, beta = (jax.ShapeDtypeStruct(shape, like.dtype) for shape in (like.shape[1:], ()))
        shape = jax.eval_shape(lambda *x: self.log_partition(*x), field, beta).shape
        if shape not in ((), like.shape[:1]):
            raise ValueError(
                f"{type(self).__name__}.log_partition returned shape {shape} for a field of shape "
                f"{field.shape}. Return one number, or one for each of the {like.shape[0]} units "
                "if the parameters differ between them."
            )
        return bool(shape)

    @_traced_once
    def _covariances_at(self, fields: Array, beta: Array) -> Array:
        return blocks_of(jax.linearize(lambda x: self.means_at(x, beta), fields)[1], fields)

    def _gap(self, fields: Array, means: Array, beta: Array, hint: Hint) -> Array:
        """Return the residual of the equation that `fields_for` solves."""
        return jnp.where(hint.mask(means), fields, self.means_at(fields, beta) - means)

    def _variance_floor(self, means: Array) -> Float[Array, " n"]:
        """Return the smallest variance that can be distinguished from rounding error.

        The floor is higher for units without `states`, whose variance is computed less accurately
        as a difference of second moments.
        """
        eps = epsilon(means.dtype) ** (2 if self.offers("states") else 1)
        least = float(jnp.finfo(means.dtype).tiny) ** 0.3  # 1 / least**3 is still finite.
        return eps * _inverse.lengths(jax.lax.stop_gradient(means)) ** 2 + least

    def _search(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return the fields that come closest to giving these means, without derivatives."""
        if hint.is_exact:
            return hint.fields
        units, goal, beta, hint = stop_gradient((self, means, beta, hint))
        start = jnp.zeros_like(goal) + (0 if hint.fields is None else hint.fields)
        size = _inverse.lengths(jnp.abs(goal) + units.deviations_at(start, beta))
        tol, floor = 4 * epsilon(goal.dtype) * size, units._variance_floor(goal)
        return _inverse.search(lambda x: units._gap(x, goal, beta, hint), start, tol, floor)


def are_spins(units: Any) -> bool:
    """Return whether the units are ±1 spins with a uniform base measure and no parameters.

    Some algorithms have faster forms for such units. The test looks at the states rather than the
    class, so that custom units qualify too.
    """
    if jax.tree.leaves(units) or not units.offers("states"):
        return False
    with jax.ensure_compile_time_eval():
        states: Any = concrete(getattr(units, "states", None))
        if not np.array_equal(states, [-1, 1]):
            return False
        return all(concrete(units.log_weight(state, np.ones(()))) == 0 for state in states)


def are_categories(units: AbstractUnits) -> bool:
    """Return whether the units are categorical: integer states, with probabilities as means."""
    return units.state_shape((1, 1)) == (1,)


def fields_give_marginals(units: AbstractUnits) -> bool:
    """Return whether a unit's local fields determine the probability of each of its states."""
    return are_spins(units) or are_categories(units)


def uniform_field(like: Array) -> Array:
    """Return the uniform field that is conjugate to the magnetisation.

    It is 1 at each scalar unit. For vector units it is 1 at the first entry, and 0 at the others.
    """
    return jnp.ones_like(like) if like.ndim == 1 else jnp.zeros_like(like).at[:, 0].set(1)


def check_unit_shape(
    units: AbstractUnits, shape: tuple[int, ...], entries: tuple[int, ...] = ()
) -> None:
    """Raise an error unless the fields of each unit have the shape `entries`."""
    if shape[1:] != entries:
        raise ValueError(
            f"fields has shape {shape}, but {type(units).__name__} units need "
            f"{f'(n, {entries[0]})' if entries else '(n,)'}. Put the units on the first axis "
            "(flatten an image), and use jax.vmap for a batch."
        )


def state_arrays(tree: Any) -> list[Any]:
    """Return the `states` arrays of all the units in a pytree."""

    def is_listed(node: Any) -> bool:
        return isinstance(node, AbstractUnits) and getattr(node, "states", None) is not None

    return [node.states for node in jax.tree.leaves(tree, is_listed) if is_listed(node)]


def _through_all_units(function: Callable[[Array], Array], like: Any) -> Update:
    """Build an update of some units from a function that must be given all units at once."""

    def update(fields: Array, indices: Array) -> Array:
        whole = jnp.zeros_like(fields, shape=(*like.shape, fields.shape[-1]))
        return function(whole.at[indices].set(fields))[indices]

    return update


def _sum_by_unit(x: Array) -> Array:
    return x if x.ndim == 1 else x.sum(axis=1)
