"""Choosing a method and its regularisation."""
