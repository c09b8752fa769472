"""Adaptive TAP, which is expectation propagation with a Gaussian stand-in for each unit."""
