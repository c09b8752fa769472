"""Inference methods that combine many solves, or solves and samples."""
