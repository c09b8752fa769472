"""Conversion of table cells and sequences to spins or states. It runs on the host, in NumPy."""
