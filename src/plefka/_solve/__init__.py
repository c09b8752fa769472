"""Solving a free energy for one model, and linear response around the solution."""
