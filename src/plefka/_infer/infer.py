"""The best marginals that a budget of time allows, with their error."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._exact.program import EliminationProgram
from .._exact.sums import cheapest, exact_sums
from .._models.clamp import IMPOSSIBLE, as_clamp
from .._models.model import AbstractModel, check_model
from .._sample.chains import clamped_chains, explain_failure
from .._sample.replica_statistics import MAX_R_HAT
from .._support.arrays import cast, is_concrete, is_eager
from .._support.checks import check_key, check_scalar, check_temperature, warn
from .._support.progress import listening, tell
from ..units._base import are_spins
from ..units._clamp import NEVER, Clamp
from .bounds import rounding, upper_bound
from .estimates import Question, approximations, valleys
from .reference_sampler import ReferenceSampler

_SIGMAS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Answer:
    """The result of `infer`.

    Attributes:
        means: In the shape of the fields.
        marginals: `(n, states)`, with -1 before +1.
        log_z: In nats.
        method: What gave the marginals: "exact", "symmetry", "sampling", or the name of an
            approximation.
        error: The estimated mean absolute error of the marginals; 0 if they are exact.
        log_z_error: The same for `log_z`.
        log_z_bounds: `(lower, upper)`. Each is a true bound, or infinite.
        doubt: None; or in words, why neither the estimates nor their errors can be trusted.
            Marginals that follow from symmetry hold even then.
    """

    means: Float[Array, " n *q"]
    marginals: Float[Array, "n states"]
    log_z: float
    method: str
    error: float
    log_z_error: float
    log_z_bounds: tuple[float, float]
    doubt: str | None

    def __repr__(self) -> str:
        if self.method == "exact":
            return f"<Answer: exact; log Z {self.log_z:.6g}>"
        return (
            f"<Answer: {self.method}{', NOT TO BE TRUSTED' if self.doubt else ''}; marginals ± "
            f"{self.error:.2g}, log Z {self.log_z:.6g} ± {self.log_z_error:.2g}, within "
            "[{:.6g}, {:.6g}]>".format(*self.log_z_bounds)
        )


def infer(
    model: AbstractModel,
    *,
    key: PRNGKeyArray | None = None,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    budget: float = 30.0,
    tol: float = 1e-3,
    exact: bool = True,
) -> Answer:
    """Marginals and log Z of a model at any coupling, and how good they are.

    They are exact if that fits the budget. Otherwise it runs parallel tempering, and tries
    mean-field approximations one after another until one lies within the noise of the samples. It
    returns that approximation, or else the samples' own estimate, and warns if nothing can be
    trusted. It chooses as it goes, so it cannot be traced. The units need a list of states.

    If spins are coupled only in pairs, and have no field and no clamp, their marginals are exactly
    one half, and only log Z is estimated. Clamp one spin to see how the others follow it.

    Args:
        model: The model.
        key: For starts and samples; fixed by default.
        temperature: T > 0.
        clamp: `(mask, values)`, as in `solve`.
        budget: About the most seconds to take. No stage is broken off, so a first call, which
            compiles for some seconds, can overrun a short budget.
        tol: Sampling stops once its error is this small.
        exact: False switches exact sums off.
    """
    with listening():
        found = answer(model, key, temperature, clamp, budget, tol, exact, tell)
    if found.doubt:
        subject = "log Z cannot" if found.method == "symmetry" else "No estimate can"
        warn(f"{subject} be trusted, nor its error. {found.doubt}")
    return found


def answer(
    model: AbstractModel,
    key: PRNGKeyArray | None,
    temperature: ArrayLike,
    clamp: Any,
    budget: float,
    tol: float,
    exact: bool,
    announce: Callable[[str], Any],
) -> Answer:
    """`infer`, with a function that is told of each stage."""
    if not (is_eager() and is_concrete((model, key, temperature, clamp, budget, tol))):
        raise ValueError(
            "infer cannot be traced. Call it outside jit, vmap and grad; or use solve with Exact "
            "or Conditioned, or parallel_tempering."
        )
    check_model(model, values=True)
    check_key(key := jax.random.key(0) if key is None else key)
    check_temperature(temperature)
    check_scalar(budget, "budget", "a positive number of seconds", lambda x: x > 0)
    check_scalar(tol, "tol", "positive", lambda x: x > 0)
    start = time.monotonic()
    model.units.require("states", "infer")
    question = Question(model, cast(temperature, model.fields.dtype), as_clamp(clamp, model))
    program, seconds = cheapest(model, question.clamp) if exact else (None, math.inf)

    def left() -> float:
        return 1 - (time.monotonic() - start) / budget

    if seconds < budget:
        announce("exact sums")
        log_z, means, marginals = _exact(program, model, question.temperature, question.clamp)
        if not np.asarray(log_z) > NEVER / 2:
            explain_failure(model, question.clamp)
            raise ValueError(IMPOSSIBLE)
        found = Answer(means, marginals, float(log_z), "exact", 0.0, 0.0, (float(log_z),) * 2, None)
    else:
        found = _approximate(question, key, left, tol, announce)
    if not is_symmetric(model, question.clamp):
        return found
    halves = np.full(found.marginals.shape, 0.5, found.marginals.dtype)
    means, marginals = jax.device_put((np.zeros_like(halves[:, 0]), halves))
    method = "exact" if found.method == "exact" else "symmetry"
    return dataclasses.replace(found, means=means, marginals=marginals, method=method, error=0.0)


def is_symmetric(model: AbstractModel, clamp: Clamp) -> bool:
    """Return whether the model is of spins, and flipping them all changes no probability."""
    is_biased = np.asarray(model.fields).any() or np.asarray(clamp.mask).any()
    return not is_biased and model.is_pairwise and are_spins(model.units)


@eqx.filter_jit
def _exact(
    program: EliminationProgram | None, model: AbstractModel, temperature: Array, clamp: Clamp
) -> tuple:
    chains, valid = clamped_chains(model, clamp)
    sums = exact_sums(chains.model.scaled(1 / temperature), chains.clamp, program)
    never = model.state_table("infer").within(chains.clamp).log_weights <= NEVER / 2
    marginals = jax.nn.softmax(jnp.where(never, NEVER, sums.logits()), axis=1)
    return jnp.where(valid, sums.log_z, jnp.nan), sums.means, marginals


def _approximate(
    question: Question, key: PRNGKeyArray, left: Callable[[], float], tol: float, announce: Callable
) -> Answer:
    """Check approximations against sampling. `left()` is the unused fraction of the budget."""
    announce("looking for valleys")
    estimates, lower, starts = valleys(question, key)
    announce("tuning the sampler")
    sampler = ReferenceSampler(question, key, starts, left)
    announce("bounding log Z")
    upper, reweighted = upper_bound(question, quick=left() < 0.5)
    estimates += reweighted
    # Approximations are judged by their marginals, which under symmetry tell nothing.
    is_known = is_symmetric(question.model, question.clamp)
    untried = [] if is_known else [*approximations(question, sampler.estimate)]
    while left() > 0:
        is_noisy = sampler.error > tol or sampler.r_hat > MAX_R_HAT
        # A method is run, and so compiled, only if the samples reject all those before it, or if
        # sampling is slow to reach `tol`, so that the answer may rest on the best approximation.
        is_needed = not any(map(sampler.accepts, estimates)) or (is_noisy and left() < 0.7)
        if untried and is_needed and left() > 0.4:
            name, method = untried.pop(0)
            announce(name)
            estimates += method()
        elif is_noisy:
            announce(f"sampling, ± {sampler.error:.2g}")
            sampler.advance()
        else:
            break
    sampled = sampler.estimate
    bounds = max(lower - rounding(question, lower), sampler.best_log_weight), upper
    best = min(filter(sampler.accepts, estimates), key=sampler.distance, default=sampled)
    gaps = np.abs(best.marginals - sampled.marginals), abs(best.log_z - sampled.log_z)
    log_z = best.log_z if gaps[1] <= sampler.log_z_error else sampled.log_z
    means, marginals = (cast(x, question.temperature.dtype) for x in (best.means, best.marginals))
    errors = max(sampler.error, float(gaps[0].mean())), sampler.log_z_error
    figures = (float(np.clip(log_z, *bounds)), best.method, *errors, bounds)
    return Answer(means, marginals, *figures, _doubt(sampler, bounds))


def _doubt(sampler: ReferenceSampler, bounds: tuple[float, float]) -> str | None:
    log_z, slack = sampler.estimate.log_z, _SIGMAS * sampler.log_z_error + 0.01
    if not np.isfinite(log_z):
        return "No chain found a state that the zeros allow. Check them, and the evidence."
    if not sampler.r_hat <= MAX_R_HAT:
        return f"The chains disagree (R-hat is {sampler.r_hat:.3g}). Raise the budget."
    if not bounds[0] - slack <= log_z <= bounds[1] + slack:
        return "The sampled log Z breaks its bounds, so a valley is misweighed. Raise the budget."
    return None
