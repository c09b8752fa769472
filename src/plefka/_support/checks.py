"""Checks of arguments.

An invalid concrete value raises `ValueError`. A traced value cannot be checked here, so it passes,
and the result reports it later through its status or as NaN.
"""

import inspect
import operator
import os
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .arrays import as_array, concrete, first_index
from .options import option

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    """Issue a warning that points at the user's call, however deep in the library it arises."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    outside = (k for k, (frame, _) in frames if not frame.f_code.co_filename.startswith(_PACKAGE))
    warnings.warn(message, stacklevel=next(outside, 1))


def check_scalar(value: Any, name: str, rule: str, holds: Callable[[Any], Any]) -> None:
    """Raise an error unless the value is a single number for which `holds` is true.

    `rule` describes the condition, and completes the sentence "`name` must be ...".
    """
    array = as_array(value, name)
    if array.ndim != 0:
        raise ValueError(
            f"{name} must be one number, but has shape {array.shape}. "
            "Use jax.vmap to run several values at once."
        )
    known = concrete(array)
    if known is not None and not holds(known):
        raise ValueError(f"{option(name)} is {known}, but must be {rule}.")


def check_non_negative(value: Any, name: str) -> None:
    """Raise an error if a number is negative or is not finite."""
    check_scalar(value, name, "a finite number, zero or more", lambda x: 0 <= x < np.inf)


def check_finite(
    values: Any, name: str, remedy: str = "Use 0 for units that are not coupled."
) -> None:
    """Raise an error if a concrete array contains NaN or infinity."""
    known = concrete(values)
    if known is not None and (index := first_index(~np.isfinite(known))) is not None:
        kind = "NaN" if np.isnan(known[index]) else "infinite"
        raise ValueError(
            f"{name}{list(index) or ''} is {kind}, but {name} must be finite. {remedy}"
        )


def check_temperature(value: Any) -> None:
    """Raise an error unless the temperature is a single positive number."""
    rule = "positive. To approach a ground state, anneal down to a small value such as 0.01"
    check_scalar(value, "temperature", rule, lambda t: t > 0)


def check_temperatures(values: Any) -> Any:
    """Return the temperatures as an array, and check that it is a non-empty positive vector."""
    array = as_array(values, "temperatures")
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"temperatures has shape {array.shape}. Pass a non-empty list, from hot to cold, "
            "such as [4.0, 2.0, 1.0]."
        )
    known = concrete(array)
    if known is not None and not np.all(known > 0):
        raise ValueError(
            f"temperatures contains {known[~(known > 0)][0]}. Make every temperature positive."
        )
    return array


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """Return the value as a Python integer, and check that it is at least `minimum`.

    The count determines the shape of an array, so it cannot be traced.
    """
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(
            f"{name} is {value!r}. Pass a Python integer. It determines the shape of an array, "
            "so it cannot be a float or a traced value."
        ) from None
    if count < minimum:
        raise ValueError(f"{option(name)} is {count}, but must be at least {minimum}.")
    return count


def check_instance(value: Any, kind: Any, name: str, example: str) -> None:
    """Raise an error if an argument has the wrong type, such as a class instead of an instance."""
    if not isinstance(value, kind):
        got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise ValueError(f"{name} must be an object such as {example}, but is {got}.")


def is_key(value: Any) -> bool:
    """Return whether the value is an array of typed random keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_key(key: Any) -> None:
    """Raise an error unless `key` is a single random key, either typed or raw."""
    typed = is_key(key)
    raw = getattr(key, "dtype", None) == np.uint32 and not typed
    if not ((typed and key.ndim == 0) or (raw and key.ndim == 1)):
        raise ValueError(
            "key must be one random key, such as jax.random.key(seed). To run with several keys, "
            "use jax.vmap."
        )


def as_spins(value: Any, name: str, dtype: Any) -> Array:
    """Convert an array of ±1 values, or a `Table`, to an array of spins.

    Any other value raises an error if it is concrete, and becomes NaN if it is traced.
    """
    if getattr(value, "n_missing", 0):
        raise ValueError(
            f"{name} has missing values. Pass only the complete rows of its .spins array."
        )
    array = as_array(getattr(value, "spins", value), name)
    known = concrete(array)
    if known is None:
        return jnp.where(jnp.abs(array) == 1, array.astype(dtype), jnp.nan)
    wrong = np.abs(known.astype(np.float32)) != 1
    if wrong.any():
        raise ValueError(
            f"{name} contains {known[wrong][0]}, but a spin is +1 or -1. "
            "If your values x are 0 and 1, convert them with 2 * x - 1."
        )
    return jnp.asarray(array, dtype)


def as_weights(weights: Any, count: int) -> tuple[Any, Any]:
    """Return one weight per row, and a flag that is false if traced weights are invalid.

    Concrete weights stay on the host, and raise an error if they are invalid.
    """
    if weights is None:
        return np.ones(count), True
    array = as_array(weights, "weights")
    if array.shape != (count,):
        raise ValueError(
            f"weights has shape {array.shape}. Pass one weight for each of the {count} rows."
        )
    known = concrete(array)
    if known is None:
        return array, jnp.all(array >= 0) & (array.sum() > 0) & jnp.isfinite(array.sum())
    if not (np.all(known >= 0) and 0 < known.sum() < np.inf):
        raise ValueError(
            f"{option('weights')} must be finite, not negative, and not all zero. Each weight says "
            "how many times its row is counted."
        )
    return known.astype(float), True


def as_mask(mask: Any, n: int) -> Any:
    """Return a boolean matrix that is true for the allowed couplings and false on the diagonal.

    A concrete mask stays on the host.
    """
    off_diagonal = ~np.eye(n, dtype=bool)
    if mask is None:
        return off_diagonal
    array = as_array(mask, "mask")
    if array.shape != (n, n):
        raise ValueError(f"mask has shape {array.shape}. Pass booleans of shape {(n, n)}.")
    known = concrete(array)
    if known is None:
        return (array != 0) & (array.T != 0) & off_diagonal
    if not np.array_equal(known, known.T) or not np.isin(known, (0, 1)).all():
        raise ValueError(
            "mask must be a symmetric matrix of booleans. To make a boolean mask symmetric, pass "
            "mask | mask.T."
        )
    return (known != 0) & off_diagonal
