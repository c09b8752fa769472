"""The result of `train`."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, Int

from .._support.summary import span, summary

# The members of a `Training` that are saved to a file, besides its model.
TRAINING_ARRAYS = ("steps", "errors", "skipped", "log_likelihoods")
TRAINING_LISTS = ("_optimizer", "_chains")


class Training(eqx.Module):
    """A trained model. Pass it to `train` to go on, or to `io.save` as a checkpoint.

    The records have an entry for each step of the last call, and are None if the estimator
    keeps no such record.

    Attributes:
        model: The trained model.
        steps: The number of updates so far, over all calls.
        errors: The fraction of a step's patterns in which the mean of some output, in the free
            phase and before the update, was nearer to another state than to the target.
        skipped: How many of a step's patterns were left out because a solve failed.
        log_likelihoods: For `PersistentMeans`, a step's mean log-likelihood, with Z summed over
            the modes of the free energy that the chains are in. For a `BeliefNetwork`, the
            bound that its sweeps reached, or the log-likelihood under the estimator's free energy.
    """

    model: Any
    steps: Int[Array, ""]
    errors: Float[Array, " steps"] | Any
    skipped: Int[Array, " steps"] | Any
    log_likelihoods: Float[Array, " steps"] | Any
    _optimizer: list[Array] = eqx.field(repr=False)
    _chains: list[Array] = eqx.field(repr=False)

    @summary
    def __repr__(self) -> str:
        records = {"errors": self.errors, "log-likelihood": self.log_likelihoods}
        last = [f", last {name} {span(x[..., -1])}" for name, x in records.items() if x is not None]
        return f"{span(self.steps)} steps{''.join(last)}\n  {self.model!r}"
