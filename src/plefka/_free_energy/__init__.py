"""Gibbs free energies, with one module or package for each approximation."""
