"""Exact sums over all states, by enumeration or by variable elimination."""
