"""The tasks of Peterson and Anderson (1987). `plefka reproduce` runs both papers' protocols."""

from ._tasks import Task, encoder, parity, symmetry

__all__ = ["Task", "encoder", "parity", "symmetry"]
