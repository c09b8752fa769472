"""A user's options for a fit, checked against the method and the data."""

from typing import Any

import jax
import numpy as np

from .._models.ising import Ising
from .._support.arrays import concrete, is_concrete
from .._support.checks import as_mask, check_key, check_non_negative, check_scalar
from .._support.memory import check_device_memory
from .inputs import Inputs
from .method import Options
from .methods import METHODS
from .moments import Moments
from .rows import Rows


def make_options(
    inputs: Inputs,
    name: str,
    *,
    key: Any = None,
    pseudocount: Any = None,
    l2: Any = None,
    l1: Any = None,
    mask: Any = None,
    tol: Any = None,
) -> Options:
    """The options as arrays, with the defaults of the method `name` filled in."""
    method, n, dtype = METHODS[name], len(inputs.names), inputs.dtype
    if method.reads is Rows and isinstance(inputs.data, Moments):
        raise ValueError(f"Method {name!r} needs samples. Pass them, or fit Moments with 'tap'.")
    for label, penalty in ("l2", l2), ("l1", l1):
        if penalty is not None:
            check_non_negative(penalty, label)
            if label not in method.penalties and concrete(penalty) != 0:
                takers = " or ".join(repr(x) for x, m in METHODS.items() if label in m.penalties)
                raise ValueError(f"Method {name!r} takes no {label}. Use pseudocount, or {takers}.")
    if pseudocount is not None:
        rule = "a share from 0 to below 1; for k imaginary rows among N, pass k / (N + k)"
        check_scalar(pseudocount, "pseudocount", rule, lambda x: 0 <= x < 1)
    if tol is not None:
        check_non_negative(tol, "tol")
    key = jax.random.key(0) if key is None else key
    check_key(key)
    check_device_memory(
        method.footprint(n) * dtype.itemsize,
        f"Fitting {n:,} spins by {name}",
        "Choose fewer columns (--columns), or transpose the table if the spins are its rows.",
    )
    return Options(
        inputs.scalar(0 if pseudocount is None else pseudocount),
        inputs.scalar(0 if l2 is None else l2),
        None if l1 is None or concrete(l1) == 0 else inputs.scalar(l1),
        jax.device_put(as_mask(mask, n)),
        inputs.scalar(method.tolerances[dtype.itemsize == 8] if tol is None else tol),
        key,
        Ising(np.zeros((n, n), dtype)),
        not is_concrete((inputs.data, pseudocount, l2, l1, tol)),
    )
