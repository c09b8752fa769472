"""Adaptive TAP, which is expectation propagation with a Gaussian site for each unit."""
