"""Conversion of labelled arrays to a pandas DataFrame."""

from typing import Any

import numpy as np

from .._solve.status import Status
from .._support.trees import is_private, named_leaves


def to_frame(labels: dict[str, list], values: Any, flags: dict[str, np.ndarray]) -> Any:
    """Return a DataFrame with a row for each combination of labels.

    The labels index the leading axes of each leaf of `values`, and of each array in `flags`.
    """
    import pandas

    shape = tuple(map(len, labels.values()))
    positions = np.indices(shape).reshape(len(shape), -1)
    columns = {
        name: pandas.Series(axis).take(position).reset_index(drop=True)
        for (name, axis), position in zip(labels.items(), positions, strict=True)
    }
    results: dict[str, Any] = {}
    for name, leaf in _public(values).items():
        rows = leaf.reshape(positions.shape[1], *leaf.shape[len(shape) :])
        if leaf.dtype == object:  # Each row holds a separate pytree.
            results |= dict(pandas.DataFrame([_public(row, name) for row in rows]).items())
        else:
            results[name] = rows if rows.ndim == 1 else pandas.Series(list(rows))
    for name, column in results.items():
        name = name or "result"
        columns[f"result.{name}" if name in labels or name in flags else name] = column
    return pandas.DataFrame(columns | {name: flag.ravel() for name, flag in flags.items()})


def _public(tree: Any, name: str = "") -> dict[str, Any]:
    """Return the public leaves by their dotted names, with names in place of status codes."""
    return {
        path: _status_names(leaf) if path.rpartition(".")[2] == "status" else leaf
        for path, leaf in named_leaves(tree, name)
        if not is_private(path)
    }


def _status_names(leaf: Any) -> Any:
    """Return the name of each `Status` code, or the leaf unchanged if it holds other values."""
    codes = np.asarray(leaf)
    if codes.dtype.kind not in "iu" or not np.isin(codes, list(Status)).all():
        return leaf
    return np.array([Status(code).name.lower() for code in range(len(Status))])[codes]
