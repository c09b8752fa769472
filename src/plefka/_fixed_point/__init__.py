"""Solvers for fixed points x = F(x): the loop, its update rules and implicit differentiation."""
