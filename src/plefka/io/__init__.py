"""Files in and out."""

from ._read import read_table

__all__ = ["read_table"]
