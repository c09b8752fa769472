"""Kinetic Ising dynamics: simulation, mean-field evolution and the stationary state."""
