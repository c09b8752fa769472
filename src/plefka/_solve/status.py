"""Status codes, which say how an iteration ended and which input was invalid."""

import enum
from collections import Counter
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


class Status(enum.IntEnum):
    """The codes in `Solution.status`, which say how a solver ended.

    Compare a code with `==`, or read its explanation in `Status(int(code)).message`.

    Attributes:
        CONVERGED: The solver found a solution.
        OUT_OF_STEPS: The residual was still above the tolerance after `max_steps` steps.
        NOT_FINITE: The free energy or its gradient is NaN or infinite.
        INVALID_INPUT: The model, temperature, clamp or starting point is invalid.
        UNSTABLE: The solver stopped on a saddle point.
        OUTSIDE_VALIDITY: The solver found a solution, but the approximation does not hold there.
        DUPLICATE: `minima` found the same solution from another starting point.
        NO_DISTRIBUTION: The model cannot be normalised, or forbids every state.
        NOT_FOUND: A search, such as for a saddle point, did not find a point of the requested type.
    """

    CONVERGED = 0
    OUT_OF_STEPS = 1
    NOT_FINITE = 2
    INVALID_INPUT = 3
    UNSTABLE = 4
    OUTSIDE_VALIDITY = 5
    DUPLICATE = 6
    NO_DISTRIBUTION = 7
    NOT_FOUND = 8

    @property
    def message(self) -> str:
        """A description of what happened, with advice on what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The solver converged.",
    Status.OUT_OF_STEPS: "The solver ran out of steps. Raise max_steps or tol, or use float64.",
    Status.NOT_FINITE: (
        "The free energy or its gradient is not finite. If the free energy is a custom one, check "
        "it at m = 0 and m = ±1. If the couplings overflow, rescale them. If a factor contains a "
        "zero, the Weiss free energy is infinite, so use Bethe."
    ),
    Status.INVALID_INPUT: (
        "The model, temperature, clamp or starting point is invalid. The solution's invalid_input "
        "says which. Outside jit and vmap, the same call raises an error with the details."
    ),
    Status.UNSTABLE: (
        "The solver stopped on a saddle point of the free energy. Raise max_steps, or pass init to "
        "start from another point."
    ),
    Status.OUTSIDE_VALIDITY: (
        "The approximation does not hold here: the solution violates Plefka's condition, or has a "
        "negative Bethe entropy. Raise the temperature, look for other solutions with "
        "plefka.minima, or use Weiss or Exact."
    ),
    Status.DUPLICATE: (
        "plefka.minima found the same solution from another starting point. The distinct solutions "
        "come first in its result, and its count says how many there are."
    ),
    Status.NO_DISTRIBUTION: (
        "The model has no distribution: either its Gaussian units cannot be normalised, or its "
        "zeros forbid every state. Lower the variances or the couplings, or check the clamp. For a "
        "regression with very little noise, the cause may be rounding in float32, so use float64."
    ),
    Status.NOT_FOUND: (
        "The search did not reach a point of the requested type, and there may be no such point. "
        "Start closer to the point that you expect, or use float64."
    ),
}
WITHOUT_MEANS = (Status.INVALID_INPUT, Status.NO_DISTRIBUTION, Status.NOT_FINITE, Status.NOT_FOUND)


def first_failure(failures: dict[Status, Any]) -> Int[Array, ""]:
    """Return the first status whose flag is true, or `CONVERGED` if none is."""
    status: Any = np.int32(Status.CONVERGED)
    for code, applies in reversed(failures.items()):
        status = jnp.where(applies, np.int32(code), status)
    return status


def describe_statuses(codes: Any) -> str:
    """Return the name of one status, or for an array of codes, the count of each status."""
    counts = Counter(Status(code).name.lower() for code in np.ravel(codes).tolist())
    parts = [f"{count:,} {name}" if np.ndim(codes) else name for name, count in counts.items()]
    return ", ".join(parts).replace("_", " ") or "empty"


class InvalidInput(enum.IntEnum):
    """The codes in `Solution.invalid_input`, which say which input failed its check.

    If several inputs failed, the highest code is reported. Read its explanation in
    `InvalidInput(int(code)).message`.

    Attributes:
        NONE: All inputs are valid.
        INIT: The starting means are invalid.
        CLAMP: The clamp is invalid, or a field is infinite and the units do not allow that.
        UNITS_OR_FIELDS: A field, the offset or a parameter of the units is invalid.
        COUPLINGS: The couplings or their edges are invalid.
        TEMPERATURE: The temperature is not positive.
    """

    NONE = 0
    INIT = 1
    CLAMP = 2
    UNITS_OR_FIELDS = 3
    COUPLINGS = 4
    TEMPERATURE = 5

    @property
    def message(self) -> str:
        """A description of what is wrong with the input."""
        return _INPUT_MESSAGES[self]


_INPUT_MESSAGES = {
    InvalidInput.NONE: "The input is valid.",
    InvalidInput.INIT: "init contains means that the units cannot have.",
    InvalidInput.CLAMP: (
        "A unit is clamped to a value that is not one of its states, or that an infinite field "
        "rules out. Or a field is infinite, and these units cannot be clamped by an infinite "
        "field."
    ),
    InvalidInput.UNITS_OR_FIELDS: (
        "A field is NaN, or the offset or a parameter of the units is not finite or out of range."
    ),
    InvalidInput.COUPLINGS: (
        "The couplings are not finite, are not symmetric, or couple a unit to itself. Or an edge "
        "or a triplet is listed twice, or refers to a unit that does not exist."
    ),
    InvalidInput.TEMPERATURE: "The temperature is not positive.",
}
