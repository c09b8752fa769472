"""What a researcher writes in NumPy: expectation propagation with damping, and no safeguard."""

import numpy as np


def _propagate(design, observations, density, noise_variance, tol):
    """The means under a spike and a slab of unit variance, or NaN if the steps fail."""
    q, h = design.T @ design / noise_variance, design.T @ observations / noise_variance
    precisions, fields = np.full_like(h, 1 / density), np.zeros_like(h)
    for _ in range(1000):
        covariance = np.linalg.inv(q + np.diag(precisions))
        c, mu = np.diag(covariance), covariance @ (h + fields)
        a, b = 1 / c - precisions, mu / c - fields
        slab = 1 / (1 + (1 / density - 1) * np.sqrt(1 + a) * np.exp(-(b**2) / (2 + 2 * a)))
        m = slab * b / (1 + a)
        v = slab / (1 + a) + slab * (1 - slab) * (b / (1 + a)) ** 2
        if not np.abs(m - mu).max() > tol * max(np.abs(m).max(), 1):  # NaN ends the steps too
            return m
        precisions += 0.3 * (1 / v - a - precisions)
        fields += 0.3 * (m / v - b - fields)
    return np.nan * h


def sparse_regression(designs, observations, **options):
    def run():
        with np.errstate(invalid="ignore"):
            pairs = zip(designs, observations, strict=True)
            return {"means": np.array([_propagate(*pair, **options) for pair in pairs])}

    return run
