"""Exact statistics of a small fitted model.

The held-out scores, the comparison of the model with the data, and the report all call one compiled
program, because compiling an enumeration takes far longer than running it.
"""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from ..._exact.enumeration import activity_and_products
from ..._models.ising import Ising

MAX_ENUMERATED = 24
_TRIPLETS = 2000


class Statistics(NamedTuple):
    """The exact statistics of a model, in float64 on the host."""

    log_z: float
    means: np.ndarray
    covariance: np.ndarray
    activity: np.ndarray  # the probability that K spins are +1, for K from 0 to n
    triplets: np.ndarray  # the third central moment of each of `some_triplets(n)`


def exact_log_z(model: Ising) -> float:
    """Return log Z, without the cost of the other statistics."""
    return float(_enumerate(model, np.False_)[0])


def exact_statistics(model: Ising) -> Statistics:
    """Return log Z, the moments up to third order, and the distribution of the activity."""
    found = jax.device_get(_enumerate(model, np.True_))
    log_z, activity, products = (np.asarray(x, float) for x in found)
    n = len(model.fields)
    pairs, triples = products[: n * n].reshape(n, n), products[n * n :]
    m = pairs.diagonal().copy()
    c = np.where(np.eye(n, dtype=bool), 1, pairs) - np.outer(m, m)
    i, j, k = some_triplets(n).T
    third = triples - m[i] * c[j, k] - m[j] * c[i, k] - m[k] * c[i, j] - m[i] * m[j] * m[k]
    return Statistics(float(log_z), m, c, activity, third)


@eqx.filter_jit
def _enumerate(model: Ising, with_moments: ArrayLike) -> tuple[Array, Array, Array]:
    bits = 1 << np.arange(len(model.fields))
    pairs = bits[:, None] | bits[None]  # The diagonal holds the single spins.
    triples = bits[some_triplets(len(bits))].sum(axis=1)
    return activity_and_products(model, np.r_[pairs.ravel(), triples], with_moments)


def some_triplets(n: int) -> np.ndarray:
    """Return the triplets of spins for a report: all of them, or a fixed random set of 2,000."""
    rng = np.random.default_rng(0)
    if n <= 100:
        found = np.array([*itertools.combinations(range(n), 3)], int).reshape(-1, 3)
        return found[np.sort(rng.permutation(len(found))[:_TRIPLETS])]
    return np.sort([rng.choice(n, 3, replace=False) for _ in range(_TRIPLETS)], axis=1)
