"""A user's own parts, and sums over the states of any parts in plain NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

import plefka as pf

SPIN_1 = np.array([-1.0, 0.0, 1.0])


class BlumeCapel(pf.units.AbstractUnits):
    crystal_field: jax.Array

    def log_partition(self, field, beta):  # of one unit; field is already divided by T
        return jnp.log1p(2 * jnp.exp(-beta * self.crystal_field) * jnp.cosh(field))


class TiltedBlumeCapel(BlumeCapel):
    def tilted_log_partition(self, field, precision, beta):
        return jnp.log1p(2 * jnp.exp(-beta * self.crystal_field - precision / 2) * jnp.cosh(field))


class Ring(pf.operators.AbstractOperator):  # symmetric, with a zero diagonal
    strength: jax.Array

    def apply(self, x, power=1):  # (W**power) @ x
        return self.strength**power * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0))


class Clock(pf.units.AbstractUnits):
    """Three directions in the plane, of which the first is favoured."""

    bias: jax.Array

    @property
    def states(self):
        angles = 2 * np.pi * np.arange(3) / 3
        return np.c_[np.cos(angles), np.sin(angles)]

    def log_weight(self, state, beta):
        return beta * self.bias * (state[0] > 0.9)

    def log_partition(self, field, beta):
        return jax.nn.logsumexp(self.states @ field + beta * self.bias * (np.arange(3) == 0))


def ring_matrix(n):
    return np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), -1, 0)


def symmetric(seed, n, scale, q=None):
    rng, upper = np.random.default_rng(seed), np.tri(n, k=-1)
    if q is None:
        half = rng.normal(0, scale, (n, n)) * upper
        return half + half.T
    half = rng.normal(0, scale, (n, q, n, q)) * upper[:, None, :, None]
    return half + half.transpose(2, 3, 0, 1)


WEIGHTS = np.random.default_rng(0).normal(0, 0.5, (4, 3))
VARIANCES = np.array([0.5, 1.0, 1.5, 0.8])
CIRCLE = np.c_[np.cos(np.arange(14) * np.pi / 7), np.sin(np.arange(14) * np.pi / 7)]
LINE = np.linspace(-8, 8, 33)


def kind(name):
    """Four units; and for each, its states, their own log-weights, and the log of their measure.

    Continuous units have the nodes of a quadrature.
    """
    spin, binary = ([-1.0, 1.0], 0, 0), ([0.0, 1.0], 0, 0)
    line = [(LINE, -(LINE**2) / (2 * v), np.log(0.5)) for v in VARIANCES]
    match name:
        case "Spin":
            return pf.units.Spin(), [spin] * 4
        case "Binary":
            return pf.units.Binary(), [binary] * 4
        case "Discrete":
            return pf.units.Discrete([-1, 0, 2], WEIGHTS), [([-1.0, 0, 2], w, 0) for w in WEIGHTS]
        case "Categorical":
            return pf.units.Categorical(3), [(np.eye(3), 0, 0)] * 4
        case "Gaussian":
            return pf.units.Gaussian(VARIANCES), line
        case "Sphere":
            return pf.units.Sphere(2), [(CIRCLE, 0, -np.log(14))] * 4
        case "Stacked":
            runs = (pf.units.Gaussian(VARIANCES[:2]), 2), (pf.units.Binary(), 1)
            return pf.units.Stacked(*runs, (pf.units.Spin(), 1)), [*line[:2], binary, spin]
        case "Stacked lists":
            runs = (pf.units.Spin(), 1), (pf.units.Discrete(SPIN_1, WEIGHTS[1:]), 3)
            return pf.units.Stacked(*runs), [spin, *((SPIN_1, w, 0) for w in WEIGHTS[1:])]
        case "BlumeCapel" | "TiltedBlumeCapel":
            return globals()[name](0.4), [(SPIN_1, -0.4 * SPIN_1**2, 0)] * 4
        case "Clock":
            return Clock(0.4), [(Clock(0.4).states, 0.4 * (np.arange(3) == 0), 0)] * 4


LISTED = ("Spin", "Binary", "Discrete", "Categorical", "Stacked lists", "Clock")
KINDS = (*LISTED, "Gaussian", "Sphere", "Stacked", "BlumeCapel")


def example(name, couplings, operator=None):
    """A model of four units, and a function from a temperature and a clamp to its `Truth`."""
    units, sites = kind(name)
    fields = np.random.default_rng(1).normal(0, 0.4, (4, *np.shape(sites[0][0])[1:]))
    model = pf.Model(units, operator or pf.operators.Dense(couplings), fields, 0.2)
    return model, lambda *setting: Truth(sites, couplings, fields, 0.2, *setting)


def some_clamp(name):
    """It holds unit 1 at a state in the middle of its list."""
    states = np.asarray(kind(name)[1][1][0])
    value = 1 if name == "Categorical" else states[(len(states) + 1) // 2 - 1 + (len(states) > 9)]
    return np.arange(4) == 1, np.broadcast_to(value, (4, *np.shape(value)))


class Truth:
    def __init__(self, sites, couplings, fields, offset=0.0, temperature=1.0, clamp=None):
        sites = [
            (np.asarray(s), np.broadcast_to(own, len(s)), measure) for s, own, measure in sites
        ]
        for i in np.flatnonzero(clamp[0]) if clamp else ():
            (s, own, _), value = sites[i], clamp[1][i]
            k = (
                value
                if s.ndim > np.ndim(value) + 1
                else np.abs(s - value).reshape(len(s), -1).sum(1).argmin()
            )
            sites[i] = (s[k : k + 1], own[k : k + 1], 0)
        self.digits = np.stack(np.indices([len(s) for s, _, _ in sites]), -1).reshape(
            -1, len(sites)
        )
        x = self.states = np.stack(
            [s[k] for (s, _, _), k in zip(sites, self.digits.T, strict=True)], 1
        )
        flat = x.reshape(len(x), -1)
        if couplings.ndim == 2:
            couplings = np.kron(couplings, np.eye(fields[0].size))
        self.log_weights = (
            np.sum(flat @ couplings.reshape(fields.size, -1) * flat, axis=1) / 2
            + flat @ fields.ravel()
            + sum(own[k] for (_, own, _), k in zip(sites, self.digits.T, strict=True))
            + offset
        )
        logits = self.log_weights / temperature + sum(measure for *_, measure in sites)
        self.log_z = logsumexp(logits)
        self.p = np.exp(logits - self.log_z)
        self.means = np.tensordot(self.p, x, 1)
        centred = flat - self.means.ravel()
        self.covariance = (centred.T * self.p @ centred).reshape(2 * fields.shape)

    def marginal(self, unit):
        return np.bincount(self.digits[:, unit], self.p)


def names(value):
    """For the ids of tests."""
    return (
        value if isinstance(value, str) else f"{type(value).__name__}{getattr(value, 'order', '')}"
    )


def pairs(first, second):
    return list(itertools.product(first, second))
