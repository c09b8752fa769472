"""How an iteration ended."""

import enum
from collections import Counter
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


class Status(enum.IntEnum):
    """The codes in `Solution.status`. Compare with `==`, or read `Status(int(code)).message`."""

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
        """What happened, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The solver converged to the solution that was asked for.",
    Status.OUT_OF_STEPS: "The solver ran out of steps. Raise max_steps or tol, or use float64.",
    Status.NOT_FINITE: (
        "The free energy or its gradient is not finite. Check a free energy of your own at "
        "m = 0 and m = ±1, or rescale couplings that overflow. A zero in a factor makes Weiss "
        "infinite: use Bethe."
    ),
    Status.INVALID_INPUT: (
        "The model, temperature, clamp or start is invalid. The solution's invalid_input says "
        "which. Outside jit and vmap, the same call raises an error with the details."
    ),
    Status.UNSTABLE: (
        "The solver stopped on a saddle of the free energy. Raise max_steps, or start elsewhere "
        "with init."
    ),
    Status.OUTSIDE_VALIDITY: (
        "The approximation does not hold here: the solution breaks Plefka's condition, or has a "
        "negative Bethe entropy. Raise the temperature, try minima, or use Weiss or Exact."
    ),
    Status.DUPLICATE: "Another start of minima found the same solution. Use the first found.count.",
    Status.NO_DISTRIBUTION: (
        "The model has no distribution: its Gaussian units run away, or its zeros forbid every "
        "state. Lower the variances or the couplings, or check the clamp. A regression with very "
        "little noise only seems so in float32: use float64."
    ),
    Status.NOT_FOUND: (
        "The search did not reach a point of the kind that was asked for, and there may be none. "
        "Start it nearer to one, or use float64."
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
    """Return one status in words, or for an array of codes how many there are of each."""
    counts = Counter(Status(code).name.lower() for code in np.ravel(codes).tolist())
    parts = [f"{count:,} {name}" if np.ndim(codes) else name for name, count in counts.items()]
    return ", ".join(parts).replace("_", " ") or "empty"


class InvalidInput(enum.IntEnum):
    """The codes in `Solution.invalid_input`, which say which input failed its check.

    If several failed, the highest code is given. `InvalidInput(int(code)).message` explains it.
    """

    NONE = 0
    INIT = 1
    CLAMP = 2
    UNITS_OR_FIELDS = 3
    COUPLINGS = 4
    TEMPERATURE = 5

    @property
    def message(self) -> str:
        """What is wrong with the input."""
        return _INPUT_MESSAGES[self]


_INPUT_MESSAGES = {
    InvalidInput.NONE: "The input is valid.",
    InvalidInput.INIT: "init holds means that the units cannot have.",
    InvalidInput.CLAMP: (
        "The clamp holds a unit at a value that is no state of it, or that an infinite field rules "
        "out; or a field is infinite, and these units cannot be clamped that way."
    ),
    InvalidInput.UNITS_OR_FIELDS: (
        "A field is NaN, or the offset or a parameter of the units is not finite or out of range."
    ),
    InvalidInput.COUPLINGS: (
        "The couplings are not finite, are not symmetric, or couple a unit to itself; or an edge "
        "or a triplet is listed twice, or names a unit that does not exist."
    ),
    InvalidInput.TEMPERATURE: "The temperature is not positive.",
}
