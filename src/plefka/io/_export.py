"""Export of models and samples in formats that other tools read."""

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
from .._support.options import option
from ..units._base import are_spins
from ._files import write_atomically
from ._read_model import NamedModel


def write_edges(
    path: str | os.PathLike,
    model: AbstractModel | Fit | NamedModel,
    *,
    intervals: Intervals | None = None,
) -> None:
    """Write a model's non-zero couplings to a CSV file, strongest first.

    The columns are `source`, `target` and `coupling`. For a Potts model, the third column is
    `strength` instead: the Frobenius norm of the pair's block of couplings in the zero-sum gauge.
    In a kinetic model the source acts on the target, and the two may be the same spin.

    A name that a spreadsheet would run as a formula is written with a leading apostrophe.

    Args:
        path: The file to write.
        model: A pairwise model, a fit, or the result of `read_model`. Units are written by name, or
            by their index from 0 if the model has no names.
        intervals: Bootstrap intervals for this fit. They add the columns `low` and `high`, and the
            pairs whose coupling is zero are then listed too.

    Raises:
        ValueError: If the model has interactions that are not pairwise, or if it has
            self-couplings and is not kinetic.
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
    """Raise an error unless the intervals belong to a model of `n` units."""
    if intervals.couplings.shape[1:] != (n, n):
        raise ValueError(
            "The intervals belong to a model of a different size. Pass the result of "
            "plefka.bootstrap for this fit."
        )


def all_pairs(n: int, directed: bool) -> np.ndarray:
    """Return every pair that can have a coupling, as a row of two indices."""
    return np.argwhere(np.ones((n, n)) if directed else np.triu(np.ones((n, n)), 1))


def write_pairs(
    path: str | os.PathLike, names: Sequence[Any], pairs: np.ndarray, columns: dict[str, Any]
) -> None:
    """Write a CSV file with a row per pair: its two names, and its value in each of `columns`."""
    header, values = ["source", "target", *columns], columns.values()
    rows = ([names[i], names[j], *rest] for (i, j), *rest in zip(pairs, *values, strict=True))
    # Names that contain a comment mark must be quoted, or they would be read back as comments.
    marked = any(re.search(r"^[#%]|\s# ", str(x)) for x in names)
    text = as_csv([header, *rows], csv.QUOTE_NONNUMERIC if marked else csv.QUOTE_MINIMAL)
    write_atomically(path, text.encode(encoding_for([*names, *header])))


def write_matrix(
    path: str | os.PathLike, model: AbstractModel | Fit | NamedModel, *, coding: str = "spin"
) -> None:
    """Write a model's couplings to a CSV file, as an adjacency matrix.

    The first row and the first column hold the names of the units, and the diagonal is zero. For a
    Potts model, each entry is the pair's strength, as in `write_edges`. For a kinetic model, each
    row is a source and each column a target. The matrix is then the transpose of the model's
    `couplings`, and its diagonal need not be zero.

    Args:
        path: The file to write.
        model: A pairwise model, a fit, or the result of `read_model`.
        coding: "spin" writes the model's couplings as they are. "binary" writes the couplings of
            the equivalent model of 0/1 variables, which are four times as large; it needs a model
            of ±1 spins.

    Raises:
        ValueError: If the model has interactions that are not pairwise, or if it has self-couplings
            and is not kinetic.
    """
    names, model = named_pairwise(model)
    _refuse_self_couplings(model, "write_matrix")
    if coding not in ("spin", "binary") or (coding == "binary" and not is_of_spins(model)):
        raise ValueError(
            f"{option('coding', coding)} is not valid for this model. Choose 'spin', or 'binary' "
            "if the units are ±1 spins."
        )
    matrix = (4 if coding == "binary" else 1) * as_matrix(model, "Writing")
    rows = ([name, *row] for name, row in zip(names, matrix.tolist(), strict=True))
    write_atomically(path, as_csv([["", *names], *rows]).encode(encoding_for(names)))


def as_matrix(model: Any, job: str) -> np.ndarray:
    """Return a matrix of each pair's coupling, or of its strength for a Potts model."""
    if is_directed(model):
        return np.asarray(model.couplings).T
    n = len(model.fields)
    check_memory(
        50.0 * n**2,
        f"{job} a matrix of {n:,} units",
        "Use a part of the model, or a list of its edges.",
    )
    matrix, (pairs, weights) = np.zeros((n, n)), strongest_first(model)
    matrix[tuple(pairs.T)] = weights
    return matrix + matrix.T


def to_networkx(model: AbstractModel | Fit | NamedModel) -> Any:
    """Convert a model to a networkx graph.

    Args:
        model: A pairwise model, a fit, or the result of `read_model`.

    Returns:
        A `networkx.Graph`, or a `networkx.DiGraph` for a kinetic model. Each node has the
            attribute `field`, and also `self_coupling` if the model has self-couplings. Each
            non-zero coupling is an edge with the attribute `weight`. For a Potts model, `field`
            is a list and `weight` is the pair's strength, as in `write_edges`.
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
    """Raise an error for self-couplings, which would be read back from the file as fields."""
    if _has_self_couplings(model):
        raise ValueError(
            f"This model has self_couplings, which {writer} cannot represent. Save it with "
            "plefka.io.save, or convert it with plefka.io.to_networkx."
        )


def strongest_first(model: AbstractModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the coupled pairs, strongest first, and their couplings (or Potts strengths).

    Each pair appears once, as a row of two indices.
    """
    if is_directed(model):
        pairs = np.argwhere(matrix := as_matrix(model, "Listing"))
        weights = matrix[tuple(pairs.T)]
    elif isinstance(model, Potts):
        norms = np.linalg.norm(np.asarray(model.zero_sum_gauge().couplings), axis=(1, 3))
        # For a unit with only one possible state, the norm is nothing but rounding error.
        varies = np.asarray(possible_states(model)).sum(axis=1) > 1
        pairs = np.argwhere(np.triu(norms) * np.outer(varies, varies))
        weights = norms[tuple(pairs.T)]
    else:
        pairs, weights = without_potential(model).as_graph().edge_list()
    order = np.argsort(-np.abs(weights), kind="stable")[: np.count_nonzero(weights)]
    return pairs[order], weights[order]


def is_directed(model: Any) -> bool:
    """Return whether the model has a separate coupling for each direction of a pair."""
    return isinstance(model, KineticIsing)


def is_of_spins(model: Any) -> bool:
    """Return whether the model's units are ±1 spins."""
    return is_directed(model) or are_spins(model.units)


def as_csv(rows: Iterable[Sequence[Any]], quoting: Any = csv.QUOTE_MINIMAL) -> str:
    """Format rows as CSV, with an apostrophe before any text that looks like a formula."""

    def inert(cell: Any) -> Any:
        return "'" + cell if isinstance(cell, str) and FORMULA.match(cell) else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\r\n", quoting=quoting)
    writer.writerows(map(inert, row) for row in rows)
    return text.getvalue()


def encoding_for(names: Sequence[Any]) -> str:
    """Return the encoding for a CSV file with these names.

    It is UTF-8, with the byte order mark that Excel needs if a name is not ASCII.
    """
    return "utf-8" if all(str(name).isascii() for name in names) else "utf-8-sig"


def named_pairwise(source: Any) -> tuple[Sequence[Any], Any]:
    """Return the names of the units and the model, and raise an error unless it is pairwise."""
    is_named = isinstance(source, Fit | NamedModel)
    model = source.model if is_named else source
    if is_directed(model):
        check_chain(model)
        return source.names if is_named else range(len(model.couplings)), model
    check_model(model, values=True)
    model = without_potential(model)
    if not model.is_pairwise or (model.operator.block_shape and not isinstance(model, Potts)):
        raise ValueError(
            f"This {type(model).__name__} cannot be described by one coupling per pair of units. "
            "Save it with plefka.io.save instead."
        )
    names = source.names if is_named else range(len(model.fields))
    return names, model
