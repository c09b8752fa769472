"""Answers in plain NumPy, which share no code with the library."""

import itertools
import os

import jax
import numpy as np

import plefka as pf


def logsumexp(x):
    """Written here because `make bench-gpu` uses this module where SciPy is not installed."""
    return x.max() + np.log(np.sum(np.exp(x - x.max())))


def random_model(seed, n, scale=0.5, field_scale=0.3, dtype=np.float64):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.normal(0, scale / np.sqrt(n - 1), (n, n)), 1)
    return pf.Ising((upper + upper.T).astype(dtype), rng.normal(0, field_scale, n).astype(dtype))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def states(n):
    return np.array(list(itertools.product([-1.0, 1.0], repeat=n)))


def state_numbers(spins):
    """Each row's index into `states`."""
    return (np.asarray(spins) > 0) @ 2 ** np.arange(np.shape(spins)[1])[::-1]


def taylor_terms(w, m, radius=0.15, points=48):
    """G's coefficients by Cauchy's formula, from its exact values at complex couplings."""
    s, values = states(len(m)), []
    for a in radius * np.exp(2j * np.pi * np.arange(points) / points):
        h = np.arctanh(m) - a * w @ m
        for _ in range(12):
            weights = np.exp(a * np.sum(s @ w * s, axis=1) / 2 + s @ h)
            mean = weights @ s / weights.sum()
            h = h - np.linalg.solve(
                s.T * weights @ s / weights.sum() - np.outer(mean, mean), mean - m
            )
        values.append(h @ m - np.log(weights.sum()))
    return np.fft.fft(values).real / points / radius ** np.arange(points)


class Enumerated:
    def __init__(self, model, temperature=1.0, clamp=None):
        w, h = np.asarray(model.couplings, float), np.asarray(model.fields, float)
        s = self.states = states(len(h))
        logits = (np.sum(s @ w * s, axis=1) / 2 + s @ h + float(model.offset)) / temperature
        if clamp is not None:
            logits[((s != clamp[1]) & clamp[0]).any(axis=1)] = -np.inf
        self.log_z = logsumexp(logits)
        self.log_p = logits - self.log_z
        self.p = np.exp(self.log_p)
        self.means = self.p @ s
        self.pairs = s.T * self.p @ s
        self.covariance = self.pairs - np.outer(self.means, self.means)

    def moments(self, n_samples=None):
        return pf.Moments(self.means, self.covariance, n_samples)

    def draw(self, seed, count):
        return np.random.default_rng(seed).choice(self.states, count, p=self.p)

    def score(self, spins):
        return self.log_p[state_numbers(spins)].mean()

    def divergence(self, model):
        return self.p @ (self.log_p - Enumerated(model).log_p)


def log_pseudolikelihood(model, spins):
    local = spins @ np.asarray(model.couplings, float) + np.asarray(model.fields, float)
    return -np.logaddexp(0, -2 * spins * local).sum(axis=1).mean()


AS_USED = bool(os.environ.get("PLEFKA_TEST_DEFAULTS"))


def slope(function, x, step=1e-5):
    """The central difference of a function of one number."""
    return (np.asarray(function(x + step)) - np.asarray(function(x - step))) / (2 * step)


def close(actual, expected, tol):
    """Equal to an absolute tolerance, with no NaN on either side.

    Where the tests run in float32, no tolerance is below a hundred times its rounding.
    """
    tol = np.maximum(tol, 1.2e-5) if AS_USED else tol
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tol, equal_nan=False)


def random_family(family, seed, scale):
    """An RBM of 4 + 3 units, 5 Potts units of 3 states, or 6 spins with 5 triplets."""
    rng = np.random.default_rng(seed)
    if family == "rbm":
        fields = rng.normal(0, 0.5, 7)
        return pf.RBM(rng.normal(0, scale / 2, (4, 3)), fields[:4], fields[4:], 0.1)
    if family == "potts":
        upper = rng.normal(0, scale / 2, (5, 3, 5, 3)) * np.tri(5, k=-1)[:, None, :, None]
        return pf.Potts(upper + upper.transpose(2, 3, 0, 1), rng.normal(0, 0.5, (5, 3)), 0.1)
    triplets, pairs = [[0, 1, 2], [3, 1, 0], [2, 4, 5], [5, 0, 3], [1, 4, 2]], random_model(seed, 6)
    strengths = rng.normal(0, scale / 3, 5)
    return pf.TripletIsing(triplets, strengths, scale * pairs.couplings, pairs.fields, 0.1)


def as_potts(ising):
    signs = np.array([-1.0, 1.0])
    couplings = np.einsum("ij,a,b->iajb", ising.couplings, signs, signs)
    return pf.Potts(couplings, np.outer(ising.fields, signs), ising.offset)


class Summed:
    """Like `Enumerated`, for the families of `random_family`."""

    def __init__(self, model, temperature=1.0, clamp=None):
        h = np.asarray(model.fields, float)
        w = np.asarray(model.weights if isinstance(model, pf.RBM) else model.couplings, float)
        if isinstance(model, pf.Potts):
            s = np.array(list(itertools.product(range(h.shape[1]), repeat=len(h))))
            x = np.eye(h.shape[1])[s]
            h = np.where((h == np.inf).any(axis=1)[:, None], np.where(h == np.inf, 0, -np.inf), h)
            weights = np.einsum("sia,iajb,sjb->s", x, w, x) / 2 + h[range(len(h)), s].sum(axis=1)
        elif isinstance(model, pf.RBM):
            s = x = states(len(h))
            weights = np.sum(s[:, : len(w)] @ w * s[:, len(w) :], axis=1) + s @ h
        else:
            s = x = states(len(h))
            weights = np.sum(s @ w * s, axis=1) / 2 + s @ h
            weights += s[:, np.asarray(model.triplets)].prod(axis=2) @ np.asarray(model.strengths)
        self.states, self.log_weights = s, weights + float(model.offset)
        logits = self.log_weights / temperature
        if clamp is not None:
            logits[((s != clamp[1]) & clamp[0]).any(axis=1)] = -np.inf
        self.log_z = logsumexp(logits)
        self.p = np.exp(logits - self.log_z)
        self.means = np.tensordot(self.p, x, 1)
        centred = (x - self.means).reshape(len(s), -1)
        self.covariance = (centred.T * self.p @ centred).reshape(2 * h.shape)
