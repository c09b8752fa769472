"""Saying what makes a data set singular."""

from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import epsilon
from .._data.table import listed
from .inputs import Inputs
from .moments import Moments
from .rows import Rows

compiled_moments = eqx.filter_jit(Rows.moments)


class Degeneracies(NamedTuple):
    """Columns and pairs whose maximum-likelihood parameters are infinite, by name."""

    constant: list[str]
    duplicates: list[str]
    unseen: list[str]  # other pairs that never show one of their four joint states; the first few
    n_unseen: int


def degeneracies(moments: Moments, names: tuple[str, ...]) -> Degeneracies:
    """Find them from concrete moments."""
    m, c = np.asarray(moments.means, float), np.asarray(moments.covariance, float)
    slack = 16 * epsilon(moments.means.dtype)
    varies = np.abs(m) < 1 - slack / 8
    pairs = np.triu(np.outer(varies, varies), 1)
    empty = sum(
        (np.outer(1 + a * m, 1 + b * m) + a * b * c <= slack).astype(np.int8)
        for a in (1, -1)
        for b in (1, -1)
    )
    duplicate, unseen = np.argwhere(pairs & (empty > 1)), np.argwhere(pairs & (empty == 1))

    def named(indices: np.ndarray) -> list[str]:
        return [f"{names[i]!r} and {names[j]!r}" for i, j in indices]

    constant = [repr(names[i]) for i in np.flatnonzero(~varies)]
    return Degeneracies(constant, named(duplicate[:1000]), named(unseen[:3]), len(unseen))


def moments_of(inputs: Inputs) -> Moments:
    """The moments of the data, whichever form it has."""
    return inputs.data if isinstance(inputs.data, Moments) else compiled_moments(inputs.data)


def singular_error(inputs: Inputs, method: str) -> ValueError:
    """The error for data on which `method` gave no finite model."""
    moments, n = moments_of(inputs), len(inputs.names)
    found = degeneracies(moments, inputs.names)
    remedy = "Remove the columns at fault, or add"
    if found.constant:
        cause = f"these columns are constant: {listed(found.constant)}"
    elif inputs.table is not None and len(inputs.table.spins) <= n:
        cause = f"it has {len(inputs.table.spins)} rows for {n} columns"
        remedy = "Check whether it needs transposing, or add"
    elif found.duplicates:
        cause = f"these columns are duplicates or opposites: {listed(found.duplicates, 3)}"
    elif found.unseen and np.linalg.eigvalsh(np.asarray(moments.covariance, float))[0] > 1e-5:
        cause = f"these pairs never show one of their four joint states: {listed(found.unseen)}"
        remedy = "Add"
    else:
        cause = "its covariance has no inverse, as when a column follows linearly from others"
    return ValueError(
        f"The data is singular for method {method!r}: {cause}. {remedy} a pseudocount such as "
        "0.01 (--pseudocount), or use the method 'auto'."
    )
