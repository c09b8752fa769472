"""Checks of options. Concrete values raise; traced ones pass, and show in a status later."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import as_array, concrete


def check_scalar(value: Any, name: str, rule: str, holds: Callable[[Any], Any]) -> None:
    """Refuse a value that is not one number, or for which `holds` is false."""
    array = as_array(value, name)
    if array.ndim != 0:
        raise ValueError(
            f"{name} must be one number, but has shape {array.shape}. "
            "Use jax.vmap to run several values at once."
        )
    known = concrete(array)
    if known is not None and not holds(known):
        raise ValueError(f"{name} is {known}, but must be {rule}.")


def check_non_negative(value: Any, name: str) -> None:
    """Refuse a negative or non-finite number."""
    check_scalar(value, name, "a finite number, zero or more", lambda x: 0 <= x < np.inf)


def check_temperature(value: Any) -> None:
    """Refuse a temperature that is not positive."""
    rule = "positive. To approach a ground state, anneal down to a small one such as 0.01"
    check_scalar(value, "temperature", rule, lambda t: t > 0)


def check_temperatures(values: Any) -> Any:
    """An annealing schedule as a non-empty vector of positive temperatures."""
    array = as_array(values, "temperatures")
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"temperatures has shape {array.shape}. Pass a list from hot to cold, "
            "such as [4.0, 2.0, 1.0]."
        )
    known = concrete(array)
    if known is not None and not np.all(known > 0):
        raise ValueError(
            f"temperatures holds {known[~(known > 0)][0]}. Make every temperature positive."
        )
    return array


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """A whole number that fixes a shape, so it cannot be traced."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(
            f"{name} is {value!r}. Pass a Python integer: it fixes a shape, so it cannot be "
            "a float or be traced."
        ) from None
    if count < minimum:
        raise ValueError(f"{name} is {count}, but must be at least {minimum}.")
    return count


def check_instance(value: Any, kind: type, name: str, example: str) -> None:
    """Refuse an argument of the wrong type, such as a class in place of an instance."""
    if not isinstance(value, kind):
        got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise ValueError(f"{name} must be an object such as {example}, but is {got}.")
