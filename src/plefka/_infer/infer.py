"""The `infer` function, which finds the best marginals that a time budget allows."""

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
from .._support.options import option
from .._support.progress import listening, tell
from ..units._base import are_spins
from ..units._clamp import NEVER, Clamp
from .bounds import rounding, upper_bound
from .estimates import Question, approximations, weiss_mixture
from .reference_sampler import ReferenceSampler

_SIGMAS = 4  # The sampled log Z may lie outside its bounds by this many standard errors.


@dataclasses.dataclass(frozen=True, repr=False)
class Answer:
    """The result of `infer`: marginals and log Z, with estimates of their errors.

    Attributes:
        means: The mean of each unit, with the same shape as `model.fields`.
        marginals: The probability of each state of each unit, of shape `(n, states)`. For spins,
            the first column is for -1 and the second for +1.
        log_z: The logarithm of the partition function, in nats.
        method: The method that gave the marginals: "exact", "symmetry", "sampling", or the name of
            an approximation, such as "bethe". "symmetry" means that flipping all spins leaves the
            model unchanged, so that every marginal is one half.
        error: The estimated mean absolute error of the marginals. It is 0 if they are exact.
        log_z_error: The estimated standard error of `log_z`. It is 0 if `log_z` is exact.
        log_z_bounds: A pair `(lower, upper)` of rigorous bounds on log Z, which hold whatever the
            sampling error is. A bound is infinite if none was found.
        doubt: None if all checks passed. Otherwise it is a warning message that says why the
            estimates and their errors cannot be trusted. If `method` is "symmetry", the warning
            concerns only log Z.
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
    """Compute the marginals and log Z of a model at any coupling strength, with their errors.

    The result is exact if summing over all states, by enumeration or variable elimination, fits in
    the time budget. Otherwise `infer` runs parallel tempering, and tries mean-field approximations
    in turn until one agrees with the samples to within their noise. It returns the marginals of the
    closest approximation that agrees, or the sampled marginals if none does. The log Z of that
    approximation is used only if it is within one standard error of the sampled log Z. `infer`
    warns if the samples themselves cannot be trusted.

    The function chooses its methods while it runs, so it cannot be used under `jit`, `vmap` or
    `grad`.

    If a model has only pairwise couplings between spins, with no fields and no clamp, every
    marginal is exactly one half by symmetry, and only log Z is estimated. Clamp one spin to see how
    the others correlate with it.

    Args:
        model: A model whose units have a finite list of states, such as spins or categories.
        key: The random key for the starting points and the samples. By default a fixed key is used.
        temperature: The temperature T > 0, by which the log-weight is divided.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        budget: The approximate time limit, in seconds. A stage that has begun is never interrupted,
            so a first call, which spends some seconds compiling, can exceed a short budget.
        tol: The target for the mean standard error of the sampled marginals. Sampling stops once it
            is reached and the chains agree.
        exact: If false, exact sums are not used even where they are affordable.

    Returns:
        An `Answer` with the marginals, log Z, their errors and the method that was used.

    Examples:
        A model of two spins is summed exactly. The second column is the probability of +1.

        >>> model = pf.Ising(jnp.array([[0.0, 1.0], [1.0, 0.0]]), jnp.array([0.5, 0.0]))
        >>> answer = pf.infer(model)
        >>> print(f"{answer.method}: log Z = {answer.log_z:.2f}")
        exact: log Z = 1.94
        >>> print([f"{p:.2f}" for p in answer.marginals[:, 1]])
        ['0.73', '0.68']
    """
    with listening():
        found = answer(model, key, temperature, clamp, budget, tol, exact, tell)
    if found.doubt:
        is_only_log_z = found.method == "symmetry"
        subject = "log Z and its error" if is_only_log_z else "The estimates and their errors"
        warn(f"{subject} cannot be trusted. {found.doubt}")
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
    """Do the work of `infer` without its warning, and call `announce` as each stage begins."""
    if not (is_eager() and is_concrete((model, key, temperature, clamp, budget, tol))):
        raise ValueError(
            "infer cannot be traced. Call it outside jit, vmap and grad. Inside them, use "
            "parallel_tempering, or solve with Exact or Conditioned."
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
        announce("computing the exact marginals and log Z")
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
    """Return whether the model has pairwise spins with no fields and no clamp.

    Flipping all the spins of such a model changes no probability.
    """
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
    """Check approximations against sampling, and return the best estimate.

    `left()` returns the unused fraction of the time budget.
    """
    announce("searching for modes with naive mean field")
    estimates, lower, starts = weiss_mixture(question, key)
    announce("tuning the temperatures of parallel tempering")
    sampler = ReferenceSampler(question, key, starts, left)
    announce("computing an upper bound on log Z")
    upper, reweighted = upper_bound(question, quick=left() < 0.5)
    estimates += reweighted
    # Approximations are judged by their marginals, which are uninformative in a symmetric model.
    is_known = is_symmetric(question.model, question.clamp)
    untried = [] if is_known else [*approximations(question, sampler.estimate)]
    while left() > 0:
        is_noisy = sampler.error > tol or sampler.r_hat > MAX_R_HAT
        # Each method costs a compilation, so it is run only if it may be needed: either the samples
        # reject all earlier methods, or sampling is slow to reach `tol` and the answer may have to
        # come from the best approximation.
        is_needed = not any(map(sampler.accepts, estimates)) or (is_noisy and left() < 0.7)
        if untried and is_needed and left() > 0.4:
            name, method = untried.pop(0)
            announce(f"trying the method {name}")
            estimates += method()
        elif is_noisy:
            announce(
                f"sampling: the error of the marginals is {sampler.error:.2g} (target: {tol:.2g})"
            )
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
    return Answer(means, marginals, *figures, _why_unreliable(sampler, bounds))


def _why_unreliable(sampler: ReferenceSampler, bounds: tuple[float, float]) -> str | None:
    """Return a message that says why the samples cannot be trusted, or None if they can."""
    log_z, slack = sampler.estimate.log_z, _SIGMAS * sampler.log_z_error + 0.01
    if not np.isfinite(log_z):
        return (
            "The sampler found no state with non-zero probability. Check that the clamp, the "
            "evidence and the zero entries of the factors allow some state."
        )
    remedy = f"Raise {option('budget')} to sample for longer."
    if not sampler.r_hat <= MAX_R_HAT:
        return (
            f"The sampler's independent chains disagree: R-hat is {sampler.r_hat:.3g}, but should "
            f"be at most {MAX_R_HAT}. {remedy}"
        )
    if not bounds[0] - slack <= log_z <= bounds[1] + slack:
        return (
            f"The sampled log Z, {log_z:.6g}, is outside the proven bounds of {bounds[0]:.6g} and "
            f"{bounds[1]:.6g}, so the sampler has given some mode the wrong weight. {remedy}"
        )
    return None
