"""Gibbs free energies, one file an approximation."""
