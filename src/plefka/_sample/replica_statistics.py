"""The state of parallel tempering, and the estimates and errors that are computed from it.

`replica_exchange.py` runs the replicas, and explains the words *replica*, *set* and *round*.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..units._clamp import NEVER
from .chains import Chains

MAX_R_HAT = 1.1  # Above this value, the sets of replicas are considered to disagree.


class Replicas(NamedTuple):
    """The states of all replicas, from the hottest to the coldest, and their betas.

    Attributes:
        states: A column of states for each temperature and set.
        betas: The factor that multiplies the log-weight at each temperature, rising from 0 to 1.
        log_weights: The part of each state's log-weight that beta multiplies. It is set only in the
            replicas that an observer receives. Between runs it is None, because the next run may
            use another model.
    """

    states: Float[Array, "n *d temperatures sets"]
    betas: Float[Array, " temperatures"]
    log_weights: Any = None

    @property
    def coldest_states(self) -> Float[Array, "n *d sets"]:
        """The states at beta = 1, which are samples of the model itself."""
        return self.states[..., -1, :]

    def swap_probabilities(self) -> Float[Array, "temperatures-1 sets"]:
        """Return the probability of accepting a swap between each pair of neighbouring replicas."""
        log_ratios = -jnp.diff(self.betas)[:, None] * jnp.diff(self.log_weights, axis=0)
        return jnp.exp(jnp.minimum(log_ratios, 0))


class Totals(NamedTuple):
    """Sums over rounds, which can be combined with `+`. Each array has a last axis of sets.

    Attributes:
        allowed: The number of rounds in which no factor forbade the coldest replica's state.
        sums: Sums over those rounds, for the coldest replica. The first row sums its log-weight.
            The other rows sum the conditional probability of each state of each unit, or the
            conditional means for units that have no list of states.
        squares: The sums of the squares of the values that `sums` adds up.
        rounds: The total number of rounds.
        swaps: The sums of `Replicas.swap_probabilities`.
        bridges: The logarithms of summed importance weights, for bridge sampling. The weights lead
            to the beta halfway between two neighbouring replicas: `bridges[0]` from the hotter
            replica, and `bridges[1]` from the colder.
    """

    allowed: Array
    sums: Array
    squares: Array
    rounds: Array
    swaps: Array
    bridges: Array

    @classmethod
    def of_round(cls, coldest: Chains, replicas: Replicas) -> "Totals":
        """Return the totals of one round. `coldest` are the chains at beta = 1."""
        model, states, log_weights = coldest.model, replicas.coldest_states, replicas.log_weights
        # A unit's conditional distribution has the same mean as its state, but a lower variance
        # (Rao-Blackwellisation).
        local = model.operator.induced_fields(states, model.fields.ndim) + model.fields[..., None]
        if model.units.offers("states"):
            logits = model.state_table("Tempering").within(coldest.clamp).logits(local)
            conditionals = jax.nn.softmax(logits, axis=1)
        else:
            means = jax.vmap(model.units.means_at, (-1, None), -1)(local, model.beta)
            conditionals = coldest.clamp.for_columns().impose(means)
        allowed = jnp.where(model.operator.obeys(states), jnp.ones_like(log_weights[-1]), 0)
        # The offset is removed, because a large one would cause the variance to be lost in
        # rounding.
        values = [log_weights[-1:] - model.offset, conditionals.reshape(-1, len(allowed))]
        sums, gaps = allowed[None] * jnp.concatenate(values), jnp.diff(replicas.betas)[:, None]
        return cls(
            allowed=allowed,
            sums=sums,
            squares=sums**2,
            rounds=jnp.ones_like(allowed),
            swaps=replicas.swap_probabilities(),
            bridges=jnp.stack([gaps * log_weights[:-1], -gaps * log_weights[1:]]) / 2,
        )

    @classmethod
    def empty(cls, coldest: Chains, replicas: Replicas) -> "Totals":
        """Return the totals of zero rounds."""
        like = jnp.zeros_like(replicas.states, shape=replicas.states.shape[-2:])
        shapes = jax.eval_shape(lambda: cls.of_round(coldest, replicas._replace(log_weights=like)))
        zeros = cls(*(jnp.zeros_like(like, shape=x.shape) for x in shapes))
        return zeros._replace(bridges=zeros.bridges + NEVER)

    def __add__(self, other: Any) -> "Totals":
        total = Totals(*map(jnp.add, self, other))
        return total._replace(bridges=jnp.logaddexp(self.bridges, other.bridges))


class Summary(NamedTuple):
    """Estimates for the model at beta = 1, with standard errors from the spread of the sets."""

    means: Array
    means_error: Array
    marginals: Any  # This and its error are None unless the units have a list of states.
    marginals_error: Any
    log_z: Array
    log_z_error: Array
    r_hat: Array
    swap_rates: Array
    log_z_at_betas: Array  # This includes forbidden states, with their finite penalty.


def summarise(coldest: Chains, hottest_log_z: Array, first: Totals, second: Totals) -> Summary:
    """Return the estimates from the totals of the two halves of a run."""
    total, model, n_sets = first + second, coldest.model, len(first.allowed)
    weights = total.allowed / total.allowed.mean()  # the relative weight of each set

    def mean_and_error(sums: Array) -> tuple[Array, Array]:
        mean = sums.sum(axis=-1, keepdims=True) / total.allowed.sum()
        expected = jax.lax.broadcast_to_rank(weights, sums.ndim) * mean
        return mean[..., 0], _standard_error(sums / total.allowed.mean() - expected)

    marginals = marginals_error = None
    if model.units.offers("states"):
        probabilities = total.sums[1:].reshape(len(model.fields), -1, n_sets)
        means, means_error = mean_and_error(model.state_table("Tempering").average(probabilities))
        marginals, marginals_error = mean_and_error(probabilities)
    else:
        means, means_error = mean_and_error(total.sums[1:].reshape(*model.fields.shape, n_sets))
    # The ratio of Z between two neighbouring betas is the ratio of their mean importance weights
    # for the beta halfway between them.
    pooled = jax.nn.logsumexp(total.bridges, axis=2)
    from_hotter, from_colder = n_sets * jnp.exp(total.bridges - pooled[..., None])
    log_z = hottest_log_z + jnp.cumulative_sum(pooled[0] - pooled[1], include_initial=True)
    return Summary(
        means=means,
        means_error=means_error,
        marginals=marginals,
        marginals_error=marginals_error,
        log_z=log_z[-1] + jnp.log(total.allowed.sum() / total.rounds.sum()),
        log_z_error=_standard_error(jnp.sum(from_hotter - from_colder, axis=0) + weights),
        r_hat=_r_hat(first, second),
        swap_rates=total.swaps.sum(axis=1) / total.rounds.sum(),
        log_z_at_betas=log_z,
    )


def _standard_error(values: Array) -> Array:
    return jnp.std(values, axis=-1, ddof=1) / values.shape[-1] ** 0.5


def _r_hat(first: Totals, second: Totals) -> Array:
    """Return the largest split R-hat, in which each half of each set counts as one chain."""
    halves = jax.tree.map(lambda *x: jnp.concatenate(x, axis=-1), first, second)
    means, squares = halves.sums / halves.allowed[None], halves.squares / halves.allowed[None]
    within, between = jnp.mean(squares - means**2, axis=1), jnp.var(means, axis=1)
    # A quantity whose variance is below this floor is effectively constant, or its variance is lost
    # in rounding.
    floor = 1e-6 + 100 * jnp.finfo(means.dtype).eps * squares.mean(axis=1)
    return jnp.sqrt(1 + jnp.max(between / (jnp.maximum(within, 0) + floor)))
