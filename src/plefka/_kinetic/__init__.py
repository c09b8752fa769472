"""Spins that move in time: simulation, mean-field dynamics and the stationary state."""
