"""The base class of all units: one required method, and defaults for everything that follows."""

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
from .._support.overrides import drop_inherited, public_members
from . import _checks, _inverse
from ._clamp import NEVER, Clamp
from ._covariance_root import CovarianceRoot, blocks_of
from ._table import StateTable

# An update takes the local fields of some units, with a last axis of chains, and the indices of
# those units. It returns their new states or means.
Update = Callable[[Array, Any], Array]

# For each thing that an algorithm may need, the sets of extras that provide it.
_WAYS = {
    "log_weight": [{"log_weight"}],
    "states": [{"log_weight", "states"}],
    "sample": [{"log_weight", way} for way in ("states", "sample", "from_noise")],
    "tilted_log_partition": [{"log_weight", "states"}, {"tilted_log_partition"}],
    "tilted_from_noise": [{"log_weight", way} for way in ("states", "tilted_from_noise")],
}
_EXTRAS = {extra for ways in _WAYS.values() for way in ways for extra in way}
_MISSING = {
    "log_weight": "the weight of a state: the extra `log_weight`",
    "states": "units with a list of states: the extras `states` and `log_weight`",
    "sample": "a way to draw a state: the extra `log_weight`, with `sample` or `states`",
    "tilted_log_partition": "the extra `tilted_log_partition`, or `states` and `log_weight`",
    "tilted_from_noise": (
        "a way to draw a state that has a self-coupling: the extra `log_weight`, with "
        "`tilted_from_noise` or `states`"
    ),
}


class Hint(eqx.Module):
    """What a solver already knows about the means that it passes to a method of the units.

    Attributes:
        clamped: The mask of the clamp, or None. A mean alone does not show that its unit is
            clamped, and so has no variance.
        fields: Local fields that give about these means, from which a search can start; or None.
        is_exact: Whether `fields` give exactly these means, so that no search is needed.
    """

    clamped: Any = None
    fields: Any = None
    is_exact: bool = eqx.field(static=True, default=False)

    def mask(self, means: Array) -> Array:
        """Return whether each entry of the means is clamped."""
        return jnp.zeros_like(means, bool) if self.clamped is None else self.clamped


NO_HINT = Hint()


def _traced_once(method: Callable) -> Any:
    """Cache the trace of a method. A solve calls these dozens of times with the same shapes."""
    jitted = eqx.filter_jit(method)
    return functools.wraps(method)(lambda *arguments: jitted(*arguments))


class AbstractUnits(eqx.Module):
    """A kind of variable s, whose base measure has the log-weight b(s).

    Subclass it and write `log_partition`. A unit is a number if the model's fields have the shape
    `(n,)`, and a vector if `(n, d)`. Array fields of the subclass are parameters that can be
    differentiated, batched and trained. If they hold a value for each unit, its methods must
    broadcast, and are called for all n units at once.

    These extras are optional. An algorithm that needs one names it in its error.

    - `log_weight(state, beta)`: b(s)/T. Clamps need it. Unless the units list their `states`, it
      must give -inf for a value that is no state.
    - `states`: an array of all k states, `(k,)` or `(k, d)`. With `log_weight`, it gives `Exact`,
      `Bethe` and sampling.
    - `sample(key, field, beta)`: a state drawn in this field. With `log_weight`, it gives sampling.
    - `from_noise(fields, noise, indices, beta)`: a faster way to draw scalar units. It turns noise
      that is uniform on (-1, 1) into states. `fields` and `noise` have a row for each unit in
      `indices`, and a column for each chain.
    - `tilted_log_partition(field, precision, beta)`: `log_partition` of a scalar unit with a
      further -precision·s²/2 in its log-weight. The precision is already divided by T, and may be
      negative; where the integral then diverges, return NaN or infinity. It gives `AdaptiveTAP` and
      self-couplings to units that have no `states`.
    - `tilted_from_noise(fields, precisions, noise, indices, beta)`: `from_noise` with that further
      term. It gives sampling to such units when they have self-couplings.

    Every other method has a default that follows from these, and can be overridden by a closed
    form. Those methods take all n units at once. In all of them `beta` is 1/T, and `fields` are
    local fields that are already divided by T. *Columns* are states in the shape of the means,
    with one more axis at the end that counts them.

    A subclass that replaces its parent's `log_partition`, `log_weight`, `states` or `sample` loses
    the parent's closed forms, which may no longer be right.
    """

    failed_state: ClassVar[float] = jnp.nan  # stands for a state that could not be drawn
    means_rule: ClassVar[str] = "means that the units can have"  # for the error on bad means

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        closed_forms = {*public_members(AbstractUnits), "from_noise"}
        closed_forms -= {"log_partition", "check_shape"}
        drop_inherited(cls, AbstractUnits, "log_partition", {*closed_forms, *_EXTRAS})
        for defining in ("log_weight", "states", "sample"):
            drop_inherited(cls, AbstractUnits, defining, closed_forms)

    @abc.abstractmethod
    def log_partition(self, field: Float[Array, "*d"], beta: Float[Array, ""]) -> Float[Array, ""]:
        """Return log Σ exp(field·s + beta·b(s)) over the states of one unit.

        `field` is already divided by T.
        """

    def offers(self, extra: str) -> bool:
        """Return whether the units have an extra, or others that can take its place."""
        present = {name for name in _EXTRAS if inspect.getattr_static(self, name, None) is not None}
        return any(way <= present for way in _WAYS.get(extra, [{"log_weight", extra}]))

    def require(self, extra: str, user: str) -> None:
        """Raise `ValueError` if the units lack an extra that the algorithm named `user` needs."""
        if not self.offers(extra):
            raise ValueError(
                f"{user} needs {_MISSING[extra]}, and {type(self).__name__} units have none. Add "
                "that, or use solve with Weiss or TAP, which need only log_partition."
            )

    # From local fields to moments.

    @_traced_once
    def log_partitions_at(self, fields: Array, beta: Array) -> Float[Array, " n"]:
        """Return `log_partition` for each unit."""
        return self._for_each_unit(self.log_partition, fields, beta)

    @_traced_once
    def means_at(self, fields: Array, beta: Array) -> Array:
        """Return the means in these fields. They are the gradient of `log_partition`."""
        if (table := self.state_table(fields, beta)) is not None:
            return table.means(fields)
        total, pull = jax.vjp(lambda x: self.log_partitions_at(x, beta), fields)
        (slopes,) = pull(jnp.ones_like(total))
        # Just short of an overflow, the slope of log(cosh x) is flushed to zero. That puts its
        # tangent above the function at a field of zero, which no convex function allows.
        at_zero = self.log_partitions_at(jnp.zeros_like(fields), beta)
        excess = total - _sum_by_unit(fields * slopes) - at_zero
        return jnp.where(aligned(excess > 1 + jnp.abs(total) / 100, fields), jnp.nan, slopes)

    def deviations_at(self, fields: Array, beta: Array) -> Array:
        """Return the standard deviation of each entry of the means."""
        blocks = self._covariances_at(fields, beta)
        variances = blocks if fields.ndim == 1 else jnp.diagonal(blocks, 0, 1, 2)
        return jnp.where(variances <= 0, 0, jnp.sqrt(jnp.where(variances <= 0, 1, variances)))

    def entropies_at(self, fields: Array, beta: Array, clamp: Clamp) -> Array:
        """Return terms in the shape of the means whose sum is the entropy plus ⟨beta·b(s)⟩."""
        total = self.clamped_log_partitions(fields, beta, clamp)
        means = clamp.impose(self.means_at(fields, beta))
        return aligned(total, fields) / fields[0].size - fields * means

    def clamped_log_partitions(self, fields: Array, beta: Array, clamp: Clamp) -> Array:
        """Return `log_partition` for each unit, summed only over the states that obey a clamp."""
        clamped = _sum_by_unit(clamp.values * fields)
        if self.offers("log_weight"):  # without it, no unit can be clamped
            clamped += self.base_log_weights(clamp.values[..., None], beta)[:, 0]
        free = self.log_partitions_at(self.restrict(fields, clamp), beta)
        return jnp.where(by_unit(clamp.mask), clamped, free)

    def covariance_root(self, fields: Array, beta: Array, clamp: Clamp) -> CovarianceRoot:
        """Return a square root of the covariance of the units, which is zero where clamped."""
        deviations = clamp.free(self.deviations_at(fields, beta))
        if fields.ndim == 1:
            return CovarianceRoot(deviations)
        return CovarianceRoot.of_blocks(deviations, self._covariances_at(fields, beta))

    def project(self, direction: Array, y: Array) -> Array:
        """Return y without its part along `direction`, in each unit whose means have a fixed sum.

        By default no unit has a fixed sum.
        """
        return y

    def tail_variances(self, like: Array, beta: Array) -> Array | None:
        """Return each unit's variance in an infinite field, or None if none is known to have any.

        Units that keep a variance there can run away, so the library then tests whether the model
        has a distribution. `like` has the shape and the dtype of the fields.
        """
        return None

    # From means to fields and moments.

    @_traced_once
    def fields_for(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return finite local fields that give these means, and zeros for clamped entries."""
        found, floor = self._search(means, beta, hint), self._variance_floor(means)
        return _inverse.differentiable(lambda x: self._gap(x, means, beta, hint), found, floor)

    def entropy_of(self, means: Array, beta: Array, hint: Hint) -> Float[Array, ""]:
        """Return the total entropy plus ⟨beta·b(s)⟩: the Legendre transform of `log_partition`."""
        fields = self.fields_for(means, beta, hint)
        total = self.clamped_log_partitions(fields, beta, self.saturated(means, hint)).sum()
        return total - jnp.sum(fields * means)

    def variances_of(self, means: Array, beta: Array, hint: Hint) -> Float[Array, " n *d_d"]:
        """Return each unit's variance, or for vectors its covariance matrix."""
        blocks = self._covariances_at(self.fields_for(means, beta, hint), beta)
        return jnp.where(aligned(hint.mask(means), blocks), 0, blocks)

    def cumulants_of(self, means: Array, beta: Array, hint: Hint, order: int) -> list[Array]:
        """Return the variance v of scalar units, and then the ratios κ₃/v to κ_order/v."""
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
        """Return for each unit whether it can have these means."""
        means = jnp.asarray(means, beta.dtype)
        if means.ndim == 1 and (table := self.state_table(means, beta)) is not None:
            gap = table.distance_outside(means)
        else:
            gap = self._gap(self._search(means, beta, NO_HINT), means, beta, NO_HINT)
        return _inverse.lengths(gap) < epsilon(means.dtype) ** 0.5 * (1 + _inverse.lengths(means))

    def saturated(self, means: Array, hint: Hint) -> Clamp:
        """Return a clamp of the entries of the means that no finite field gives."""
        mask = hint.mask(means)
        return Clamp(mask, jnp.where(mask, means, 0))

    def scale_of(self, means: Array) -> Any:
        """Return the size by which a solver divides a change of the means to get its residual."""
        return jnp.maximum(peak(means), 1)

    # States.

    @_traced_once
    def base_log_weights(self, columns: Array, beta: Array) -> Float[Array, "n count"]:
        """Return `log_weight` for each unit in each column of states."""
        log_weight = self.log_weight  # type: ignore[attr-defined]
        return jax.vmap(lambda x: self._for_each_unit(log_weight, x, beta), -1, -1)(columns)

    def state_table(self, like: Any, beta: Array, part: slice = slice(None)) -> StateTable | None:
        """Return the states and their log-weights for a run of units; None if they have no list.

        `like` has the shape and the dtype of the fields.
        """
        if not self.offers("states"):
            return None
        listed = jnp.asarray(self.states, like.dtype)  # type: ignore[attr-defined]
        states = jnp.broadcast_to(listed, (like.shape[0], *listed.shape))
        weights = self.base_log_weights(jnp.moveaxis(states, 1, -1), beta)
        return StateTable(states, jnp.where(weights <= NEVER / 2, NEVER, weights)).of(part)

    @_traced_once
    def are_states(self, columns: Array) -> Bool[Array, "n count"]:
        """Return for each unit and each column whether the unit can be in that state."""
        one: Any = np.ones((), columns.dtype)
        if (table := self.state_table(columns, one)) is None:
            return self.base_log_weights(columns, one) > NEVER / 2
        same = jnp.isclose(columns, table.pick(table.nearest(columns)), 1e-6, 1e-6)
        return same.reshape(len(same), -1, same.shape[-1]).all(axis=1)

    def state_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which users give and get a state, for fields of this shape."""
        return shape

    def as_columns(self, states: Any, like: Array, name: str) -> Array:
        """Check a user's states, of all units or of the first ones, and return them as columns.

        Under a trace, what is no state becomes NaN. `name` is the argument that errors mention.
        """
        return _checks.as_columns(self, states, like, name)

    def as_states(self, columns: Array) -> Array:
        """Convert columns to states as users get them, with a row for each."""
        return jnp.moveaxis(columns, -1, 0)

    # Clamps.

    def as_clamp(self, mask: Any, values: Any, fields: Array) -> Clamp:
        """Check a user's clamp of whole units, for a model with these fields, and convert it."""
        return _checks.as_clamp(self, mask, values, fields)

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        """Return for each unit whether some state obeys the clamp."""
        free = by_unit(~clamp.mask)
        if not self.offers("log_weight"):
            return free
        return free | self.are_states(clamp.values[..., None])[:, 0]

    def restrict(self, fields: Array, clamp: Clamp) -> Array:
        """Return local fields in which a unit's free entries take account of its clamped ones."""
        return fields

    def clamp_from_fields(self, fields: Array) -> Clamp:
        """Return the clamp that infinite fields stand for. By default they are invalid."""
        mask = jnp.isinf(fields)
        return Clamp(mask, jnp.where(mask, jnp.nan, jnp.zeros_like(fields)))

    def clamping_fields(self, values: Array) -> Array:
        """Return the local fields that would clamp entries to these values, or NaN if none do."""
        if are_spins(self):
            return jnp.copysign(jnp.inf, values).astype(values.dtype)
        return jnp.full_like(values, jnp.nan)

    # The updates that a sweep applies. `like` has the shape and the dtype of the fields.

    def mean_update(self, like: Any, beta: Array) -> Update:
        """Return the update that sets units to their means."""
        means = jax.vmap(lambda fields: self.means_at(fields, beta), -1, -1)
        return _through_all_units(means, like) if self._varies(like) else lambda x, _: means(x)

    def heat_bath_update(self, like: Any, beta: Array, seed: Seed) -> Update:
        """Return the update that draws each unit from its distribution in its local field."""
        if from_noise := getattr(self, "from_noise", None):
            return lambda x, at: from_noise(x, unit_noise(seed, at, x.shape[1], x.dtype), at, beta)
        if (table := self.state_table(like, beta)) is not None:
            return lambda fields, indices: table.draw(fields, indices, seed)
        key = jax.random.wrap_key_data(jnp.stack(seed), impl="threefry2x32")

        def draw(field: Array, number: Array) -> Array:
            own = jax.random.fold_in(key, number)
            return jnp.asarray(self.sample(own, field, beta), field.dtype)  # type: ignore[attr-defined]

        each = jax.vmap(draw, (-1, 0), -1)
        if self._varies(like):
            return _through_all_units(lambda x: each(x, jnp.arange(x.shape[-1])), like)

        def update(fields: Array, indices: Array) -> Array:
            chains = jnp.arange(fields.shape[-1])
            return jax.vmap(each)(fields, indices.astype(int)[:, None] * len(chains) + chains[None])

        return update

    def greedy_update(self, like: Any, beta: Array, present: Array, margin: Array) -> Update:
        """Return the update that moves units to their likeliest states.

        Rounding may have changed each local field by up to `margin`. Within that, the `present`
        state wins a tie, so that no unit can flip for ever.
        """
        self.require("states", "Relaxing to a best state")
        table: Any = self.state_table(like, beta)
        return table.greedy_update(present, margin)

    # Checks.

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` if fields of this shape do not suit the units."""

    def check_fields(self, fields: Array) -> None:
        """Raise `ValueError` if concrete fields or parameters are invalid.

        By default this also compares `log_partition` with the sum over `states`, and with
        `tilted_log_partition`.
        """
        _checks.check_fields(self, fields)
        _checks.check_tilt(self, fields)

    @_traced_once
    def are_valid(self, fields: Array) -> Bool[Array, " n"]:
        """Return for each unit whether its field and parameters are valid. This can be traced."""
        at_zero = self.log_partitions_at(jnp.zeros_like(fields), np.ones((), fields.dtype))
        valid = jnp.isfinite(at_zero) & by_unit(jnp.isfinite(fields))
        for array in jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array)):
            valid &= jnp.all(jnp.isfinite(array))
        return valid

    def _for_each_unit(self, method: Callable, x: Array, *rest: Array) -> Array:
        """Apply a method that is written for one unit to all of them. Its last argument is beta."""
        each = method if self._varies(x) else jax.vmap(method, (*[0] * len(rest), None))
        return jnp.asarray(each(x, *rest), x.dtype)

    def _varies(self, like: Any) -> bool:
        """Return whether the parameters hold a value for each unit."""
        field, beta = (jax.ShapeDtypeStruct(shape, like.dtype) for shape in (like.shape[1:], ()))
        shape = jax.eval_shape(lambda *x: self.log_partition(*x), field, beta).shape
        if shape not in ((), like.shape[:1]):
            raise ValueError(
                f"{type(self).__name__}.log_partition gave shape {shape} for a field of shape "
                f"{field.shape}. Return one number, or one for each of the {like.shape[0]} units "
                "if the parameters differ between them."
            )
        return bool(shape)

    @_traced_once
    def _covariances_at(self, fields: Array, beta: Array) -> Array:
        return blocks_of(jax.linearize(lambda x: self.means_at(x, beta), fields)[1], fields)

    def _gap(self, fields: Array, means: Array, beta: Array, hint: Hint) -> Array:
        """Return the function of the fields whose zero `fields_for` looks for."""
        return jnp.where(hint.mask(means), fields, self.means_at(fields, beta) - means)

    def _variance_floor(self, means: Array) -> Float[Array, " n"]:
        """Return the variance below which only rounding is left.

        Without a list of states, a variance is a difference of second moments, and less accurate.
        """
        eps = epsilon(means.dtype) ** (2 if self.offers("states") else 1)
        least = float(jnp.finfo(means.dtype).tiny) ** 0.3  # whose inverse can still be cubed
        return eps * _inverse.lengths(jax.lax.stop_gradient(means)) ** 2 + least

    def _search(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return the fields that come closest to giving these means, with no derivatives."""
        if hint.is_exact:
            return hint.fields
        units, goal, beta, hint = stop_gradient((self, means, beta, hint))
        start = jnp.zeros_like(goal) + (0 if hint.fields is None else hint.fields)
        size = _inverse.lengths(jnp.abs(goal) + units.deviations_at(start, beta))
        tol, floor = 4 * epsilon(goal.dtype) * size, units._variance_floor(goal)
        return _inverse.search(lambda x: units._gap(x, goal, beta, hint), start, tol, floor)


def are_spins(units: Any) -> bool:
    """Return whether the states are -1 and +1, with no base measure and no parameters.

    Some algorithms have faster forms for such units, whichever class provides them.
    """
    if jax.tree.leaves(units) or not units.offers("states"):
        return False
    with jax.ensure_compile_time_eval():
        states: Any = concrete(getattr(units, "states", None))
        if not np.array_equal(states, [-1, 1]):
            return False
        return all(concrete(units.log_weight(state, np.ones(()))) == 0 for state in states)


def are_categories(units: AbstractUnits) -> bool:
    """Return whether each state is an integer, and the means are the states' probabilities."""
    return units.state_shape((1, 1)) == (1,)


def fields_give_marginals(units: AbstractUnits) -> bool:
    """Return whether a unit's local fields determine the probability of each of its states."""
    return are_spins(units) or are_categories(units)


def uniform_field(like: Array) -> Array:
    """Return the change of the fields to which the magnetisation responds.

    It is one at each scalar unit, and at the first entry of each vector unit.
    """
    return jnp.ones_like(like) if like.ndim == 1 else jnp.zeros_like(like).at[:, 0].set(1)


def check_unit_shape(
    units: AbstractUnits, shape: tuple[int, ...], entries: tuple[int, ...] = ()
) -> None:
    """Refuse fields that do not have a row of shape `entries` for each unit."""
    if shape[1:] != entries:
        raise ValueError(
            f"fields has shape {shape}, but {type(units).__name__} units need "
            f"{f'(n, {entries[0]})' if entries else '(n,)'}. Pass a row for each unit, with an "
            "image flattened, or use jax.vmap for a batch."
        )


def state_arrays(tree: Any) -> list[Any]:
    """Return the lists of states of all the units within a pytree."""

    def is_listed(node: Any) -> bool:
        return isinstance(node, AbstractUnits) and getattr(node, "states", None) is not None

    return [node.states for node in jax.tree.leaves(tree, is_listed) if is_listed(node)]


def _through_all_units(function: Callable[[Array], Array], like: Any) -> Update:
    """Make an update from a function that can only take all the units at once."""

    def update(fields: Array, indices: Array) -> Array:
        whole = jnp.zeros_like(fields, shape=(*like.shape, fields.shape[-1]))
        return function(whole.at[indices].set(fields))[indices]

    return update


def _sum_by_unit(x: Array) -> Array:
    return x if x.ndim == 1 else x.sum(axis=1)
