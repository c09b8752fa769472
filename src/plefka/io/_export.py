"""Models and samples for other tools."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._fit.bootstrap import Intervals
from .._fit.result import Fit
from .._models.base import check_model
from .._models.ising import Ising
from ._files import write_atomically


def write_edges(
    path: str | os.PathLike, model: Ising | Fit, *, intervals: Intervals | None = None
) -> None:
    """Write the non-zero couplings as CSV, strongest first: source, target, coupling.

    `intervals` adds the columns low and high. A fit's spins have their names, and a bare model's
    their indices from 0. A name that a spreadsheet would run as a formula gets a leading quote.
    """
    names, couplings, _ = _parts(model)
    if intervals is not None and intervals.couplings.shape[1:] != couplings.shape:
        raise ValueError("The intervals belong to a model of another size. Bootstrap this fit.")
    columns = [couplings, *([] if intervals is None else intervals.couplings)]
    header = ["source", "target", "coupling", "low", "high"][: 2 + len(columns)]
    rows = (
        [names[i], names[j], *(x[i, j] for x in columns)] for i, j in strongest_first(couplings)
    )
    write_atomically(path, as_csv([header, *rows]).encode(encoding_for(names)))


def to_networkx(model: Ising | Fit) -> Any:
    """A `networkx.Graph` with a `field` on each node and a `weight` on each non-zero coupling."""
    import networkx

    names, couplings, fields = _parts(model)
    graph = networkx.Graph()
    graph.add_nodes_from((name, {"field": float(h)}) for name, h in zip(names, fields, strict=True))
    graph.add_weighted_edges_from(
        (names[i], names[j], float(couplings[i, j])) for i, j in strongest_first(couplings)
    )
    return graph


def strongest_first(couplings: np.ndarray) -> np.ndarray:
    """The pairs i < j with a non-zero coupling, as rows."""
    pairs = np.argwhere(np.triu(couplings, 1))
    return pairs[np.argsort(-np.abs(couplings[pairs[:, 0], pairs[:, 1]]), kind="stable")]


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """CSV in which text stays text."""

    def inert(cell: Any) -> Any:
        runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if runs else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()


def encoding_for(names: Sequence[Any]) -> str:
    """UTF-8, with the mark that Excel needs if a name goes beyond ASCII."""
    return "utf-8" if all(str(name).isascii() for name in names) else "utf-8-sig"


def _parts(source: Ising | Fit) -> tuple[Sequence[Any], np.ndarray, np.ndarray]:
    model = source.model if isinstance(source, Fit) else source
    check_model(model, values=True)
    names = source.names if isinstance(source, Fit) else range(model.fields.size)
    return names, np.asarray(model.couplings), np.asarray(model.fields)
