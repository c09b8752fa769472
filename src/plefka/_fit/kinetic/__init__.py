"""Fitting a kinetic Ising model to rows in time order."""
