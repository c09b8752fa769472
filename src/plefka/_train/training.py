"""The result of `train`."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, Int

from .._support.summary import span, summary

# The members of a `Training` that are saved to a file, besides its model.
TRAINING_ARRAYS = ("steps", "errors", "skipped", "log_likelihoods")
TRAINING_LISTS = ("_optimizer", "_chains")


class Training(eqx.Module):
    """The result of `train`: a trained model, with a record of each step.

    Pass it to `train` to continue the training, or to `io.save` to write a checkpoint. `errors`,
    `skipped` and `log_likelihoods` each have an entry for every step of the last call to `train`,
    or are None if the estimator does not record them.

    Attributes:
        model: The trained model.
        steps: The number of updates so far, over all calls to `train`.
        errors: The fraction of each step's patterns that the model got wrong before the update. A
            pattern is wrong if, in the free phase, the mean of any output is nearer to another
            state than to its target.
        skipped: The number of each step's patterns that were left out because a solve failed.
        log_likelihoods: An estimate of the mean log-likelihood of each step's patterns. With
            `PersistentMeans`, Z is summed over the minima of the free energy that the chains have
            found. For a `BeliefNetwork`, it is the lower bound that the sweeps reached, or the
            log-likelihood under the estimator's free energy.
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
