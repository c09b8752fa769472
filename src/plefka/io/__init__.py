"""Functions that read data and models from files, and that save and export models."""

from .._data.alignment import Alignment
from .._data.table import CategoricalTable, Table
from ._alignment import read_alignment
from ._export import to_networkx, write_edges, write_matrix
from ._read import read_table
from ._read_model import NamedModel, read_model
from ._store import load, load_fit, load_training, save

__all__ = [
    "Alignment",
    "CategoricalTable",
    "NamedModel",
    "Table",
    "load",
    "load_fit",
    "load_training",
    "read_alignment",
    "read_model",
    "read_table",
    "save",
    "to_networkx",
    "write_edges",
    "write_matrix",
]
