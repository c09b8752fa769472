"""The learning tasks of Peterson and Anderson (1987): parity, encoders and mirror symmetry.

The command `plefka reproduce` runs the experiments of that paper, and those of Kappen and Rodríguez
(1998).
"""

from ._tasks import Task, encoder, parity, symmetry

__all__ = ["Task", "encoder", "parity", "symmetry"]
