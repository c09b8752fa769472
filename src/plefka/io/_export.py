"""Models and samples for other tools."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._data.cells import FORMULA
from .._fit.diagnostics.bootstrap import Intervals
from .._fit.result import Fit
from .._models.k_pairwise import without_potential
from .._models.kinetic_ising import KineticIsing, check_chain
from .._models.model import AbstractModel, check_model
from .._models.potts import Potts, possible_states
from .._support.memory import check_memory
from ..units._base import are_spins
from ._files import write_atomically
from ._read_model import NamedModel


def write_edges(
    path: str | os.PathLike,
    model: AbstractModel | Fit | NamedModel,
    *,
    intervals: Intervals | None = None,
) -> None:
    """Write the non-zero couplings as CSV, strongest first: source, target, coupling.

    `intervals` adds the columns low and high, and the pairs whose coupling is zero. Spins have
    their names, or in a bare model their indices from 0. A name that a spreadsheet would run as a
    formula gets a leading quote.
    A Potts pair has a strength in place of a coupling: the norm of its zero-sum block. In a
    kinetic model the source acts on the target, and may be the same spin.
    """
    names, model = named_pairwise(model)
    _refuse_self_couplings(model, "write_edges")
    pairs, weights = strongest_first(model)
    ends = {}
    if intervals is not None:
        check_intervals(intervals, len(names))
        every = all_pairs(len(names), is_directed(model))
        zeros = every[as_matrix(model, "Listing")[tuple(every.T)] == 0]
        pairs, weights = np.r_[pairs, zeros], np.pad(weights, (0, len(zeros)))
        low, high = (end.T[tuple(pairs.T)] for end in intervals.couplings)  # as in `as_matrix`
        ends = {"low": low, "high": high}
    kind = "strength" if isinstance(model, Potts) else "coupling"
    write_pairs(path, names, pairs, {kind: weights} | ends)


def check_intervals(intervals: Intervals, n: int) -> None:
    """Refuse intervals that are not those of n units."""
    if intervals.couplings.shape[1:] != (n, n):
        raise ValueError("The intervals belong to a model of another size. Bootstrap this fit.")


def all_pairs(n: int, directed: bool) -> np.ndarray:
    """Return every pair that can have a coupling, as a row of two indices."""
    return np.argwhere(np.ones((n, n)) if directed else np.triu(np.ones((n, n)), 1))


def write_pairs(
    path: str | os.PathLike, names: Sequence[Any], pairs: np.ndarray, columns: dict[str, Any]
) -> None:
    """Write a CSV file with the two names of each pair, and its entry in each of these columns."""
    header, values = ["source", "target", *columns], columns.values()
    rows = ([names[i], names[j], *rest] for (i, j), *rest in zip(pairs, *values, strict=True))
    marked = any(re.search(r"^[#%]|\s# ", str(x)) for x in names)  # bare, they start comments
    text = as_csv([header, *rows], csv.QUOTE_NONNUMERIC if marked else csv.QUOTE_MINIMAL)
    write_atomically(path, text.encode(encoding_for([*names, *header])))


def write_matrix(
    path: str | os.PathLike, model: AbstractModel | Fit | NamedModel, *, coding: str = "spin"
) -> None:
    """Write the adjacency matrix as CSV, with names along both sides and a zero diagonal.

    `coding` is "spin", the model's own couplings, or "binary": those of the same spins as 0/1,
    which are four times as large. A Potts pair has the strength that `write_edges` gives. A
    kinetic model's has a row for each source, so it is its couplings transposed, with a diagonal.
    """
    names, model = named_pairwise(model)
    _refuse_self_couplings(model, "write_matrix")
    if coding not in ("spin", "binary") or (coding == "binary" and not is_of_spins(model)):
        raise ValueError(f"coding is {coding!r}. Choose 'spin', or for ±1 spins 'binary'.")
    matrix = (4 if coding == "binary" else 1) * as_matrix(model, "Writing")
    rows = ([name, *row] for name, row in zip(names, matrix.tolist(), strict=True))
    write_atomically(path, as_csv([["", *names], *rows]).encode(encoding_for(names)))


def as_matrix(model: Any, job: str) -> np.ndarray:
    """Each pair's coupling or strength."""
    if is_directed(model):
        return np.asarray(model.couplings).T
    n = len(model.fields)
    check_memory(50.0 * n**2, f"{job} a matrix of {n:,} units", "Take a part, or list the edges.")
    matrix, (pairs, weights) = np.zeros((n, n)), strongest_first(model)
    matrix[tuple(pairs.T)] = weights
    return matrix + matrix.T


def to_networkx(model: AbstractModel | Fit | NamedModel) -> Any:
    """A `networkx.Graph` with a `field` on each node and a `weight` on each non-zero coupling.

    For a Potts model, a field is a list, and a weight is the strength that `write_edges` gives. A
    kinetic model gives a `DiGraph`. If the model has self-couplings, each node also has its
    `self_coupling`.
    """
    import networkx

    names, model = named_pairwise(model)
    graph = networkx.DiGraph() if is_directed(model) else networkx.Graph()
    pairs, weights = strongest_first(model)
    fields = np.asarray(model.fields.T if is_directed(model) else model.fields).tolist()
    graph.add_nodes_from((name, {"field": h}) for name, h in zip(names, fields, strict=True))
    if _has_self_couplings(model):
        values = dict(zip(names, model.self_couplings.tolist(), strict=True))
        networkx.set_node_attributes(graph, values, "self_coupling")
    graph.add_weighted_edges_from(
        (names[i], names[j], float(w)) for (i, j), w in zip(pairs, weights, strict=True)
    )
    return graph


def _has_self_couplings(model: Any) -> bool:
    return not is_directed(model) and bool(np.any(model.self_couplings))


def _refuse_self_couplings(model: Any, writer: str) -> None:
    """Refuse self-couplings, since a reader would take a loop or a diagonal for a field."""
    if _has_self_couplings(model):
        raise ValueError(
            f"This model has self_couplings, which {writer} has no place for. Keep it with "
            "plefka.io.save, or use plefka.io.to_networkx."
        )


def strongest_first(model: AbstractModel) -> tuple[np.ndarray, np.ndarray]:
    """The pairs with a non-zero coupling, each once as a row; and their couplings or strengths."""
    if is_directed(model):
        pairs = np.argwhere(matrix := as_matrix(model, "Listing"))
        weights = matrix[tuple(pairs.T)]
    elif isinstance(model, Potts):
        norms = np.linalg.norm(np.asarray(model.zero_sum_gauge().couplings), axis=(1, 3))
        varies = (
            np.asarray(possible_states(model)).sum(axis=1) > 1
        )  # else the norm is only rounding
        pairs = np.argwhere(np.triu(norms) * np.outer(varies, varies))
        weights = norms[tuple(pairs.T)]
    else:
        pairs, weights = without_potential(model).as_graph().edge_list()
    order = np.argsort(-np.abs(weights), kind="stable")[: np.count_nonzero(weights)]
    return pairs[order], weights[order]


def is_directed(model: Any) -> bool:
    """Whether a pair has a coupling each way."""
    return isinstance(model, KineticIsing)


def is_of_spins(model: Any) -> bool:
    """Whether its units are ±1."""
    return is_directed(model) or are_spins(model.units)


def as_csv(rows: Iterable[Sequence[Any]], quoting: Any = csv.QUOTE_MINIMAL) -> str:
    """CSV in which text stays text."""

    def inert(cell: Any) -> Any:
        return "'" + cell if isinstance(cell, str) and FORMULA.match(cell) else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\r\n", quoting=quoting)
    writer.writerows(map(inert, row) for row in rows)
    return text.getvalue()


def encoding_for(names: Sequence[Any]) -> str:
    """UTF-8, with the mark that Excel needs if a name goes beyond ASCII."""
    return "utf-8" if all(str(name).isascii() for name in names) else "utf-8-sig"


def named_pairwise(source: Any) -> tuple[Sequence[Any], Any]:
    """The units' names, and a model whose units are coupled in pairs alone."""
    is_named = isinstance(source, Fit | NamedModel)
    model = source.model if is_named else source
    if is_directed(model):
        check_chain(model)
        return source.names if is_named else range(len(model.couplings)), model
    check_model(model, values=True)
    model = without_potential(model)
    if not model.is_pairwise or (model.operator.block_shape and not isinstance(model, Potts)):
        raise ValueError(
            f"This {type(model).__name__} is no list of coupled pairs. Keep it with plefka.io.save."
        )
    names = source.names if is_named else range(len(model.fields))
    return names, model
