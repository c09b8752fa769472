"""Fitting a model to data, when all of its units are visible."""
