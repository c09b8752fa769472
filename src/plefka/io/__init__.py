"""Files in and out."""

from .._data.table import Table
from ._export import to_networkx, write_edges
from ._read import read_table
from ._read_model import read_model
from ._store import load, load_fit, load_training, save

__all__ = [
    "Table",
    "load",
    "load_fit",
    "load_training",
    "read_model",
    "read_table",
    "save",
    "to_networkx",
    "write_edges",
]
