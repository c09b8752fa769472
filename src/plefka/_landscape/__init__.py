"""Saddles, branches of solutions, and the transitions along them."""
