"""Diagnostics for a finished fit: scores, checks, warnings and confidence intervals."""
