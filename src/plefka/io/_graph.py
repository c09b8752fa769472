"""Conversion of weighted graphs to models.

The weights are either couplings, or energies as in the formats of dimod and qbsolv.
"""

import functools
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from .._data.cells import as_name, meaning
from .._models.model import Model
from .._models.sparse import SparseIsing
from .._support.memory import check_memory
from ..operators import Sparse
from ..units import Binary

_ENTRY_COST = 750.0  # peak bytes of memory per matrix entry, including building the model
_VARTYPE = re.compile(r"""^[ \t"]*#.*?vartype *[:=] *(\w+)""", re.MULTILINE | re.IGNORECASE)
_OFFSET = re.compile(r"^# *ObjectiveOffset\b(.*)", re.MULTILINE | re.IGNORECASE)
_COUPLING = re.compile(r"[jw]\W?(_?i,?j\W?)?|.*(weight|coupling|strength).*", re.IGNORECASE)
_ENERGY = re.compile(r"q\W?(_?i,?j\W?)?|.*(qubo|bias|energy|quadratic).*", re.IGNORECASE)
_PROGRAM = re.compile(r"^[ \t]*p\s+qubo\s+\S+\s+\d+\s+(\d+)\s+(\d+)\s*$", re.MULTILINE | re.I)


class Edge(NamedTuple):
    """One term of the model: a coupling, or a field if its two nodes are the same."""

    place: str  # for messages
    first: str
    second: str
    weight: float


class Graph(NamedTuple):
    """A graph as read from a file.

    `size` is the number of nodes if the file states it, and `how` describes how the file was read.
    """

    edges: list[Edge]
    size: int | None
    how: str
    # The name of an edge list's column of weights. It is empty if that column has no name, and None
    # if there is no such column.
    heading: str | None = None
    offset: float = 0.0  # a constant energy


def node_names(cells: Collection[str]) -> dict[str, str]:
    """Map each cell to the name of its node or unit.

    Names are compared as text, so 01, 1 and 1E0 are different. The exception is when every cell is
    a whole number in a form that programs print: then 7, 7.0 and 7.000e+00 are the same name.
    """
    names = {cell: as_name(cell) for cell in cells}
    if all(name.removeprefix("-").isdecimal() for name in names.values()):
        return names
    return {x: unicodedata.normalize("NFC", x) for x in cells}


def read_matrix_market(text: str) -> Graph:
    """Parse a Matrix Market file of a real, square matrix.

    `as_model` later checks that the two triangles agree wherever both have an entry.
    """
    import scipy.io
    import scipy.sparse

    # SciPy would read 0,5 as 0. It would also read 0.5 as 0 if the header says "integer".
    content = re.sub(r"(?i)\A(.*?)(unsigned-)?integer", r"\1real", text.lstrip())
    content = content.replace(",", ".")
    stream = functools.partial(io.BytesIO, f"{content}\n".encode())
    try:
        rows, columns, count, layout, field, symmetry = scipy.io.mminfo(stream())
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"The Matrix Market header is not valid: {error} Correct the header."
        ) from None
    if rows != columns or field == "complex" or symmetry == "skew-symmetric":
        fault = f"{rows} × {columns}" if rows != columns else f"{field} and {symmetry}"
        raise ValueError(
            f"The matrix is {fault}, but a matrix of couplings must be square, real and symmetric."
        )
    job = f"Reading a matrix of {count:,} entries"
    mirrored = 1 + (symmetry != "general" and layout == "coordinate")
    check_memory(
        _ENTRY_COST * count * mirrored + 200.0 * rows,
        job,
        "Use a smaller matrix, or correct its header.",
    )
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(stream(), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"The entries of the matrix do not match its header: {error} Correct the file."
        ) from None
    if not np.isfinite(matrix.data).all():
        raise ValueError("The matrix has an entry that is not finite. Correct that entry.")
    entries = zip(*(x.tolist() for x in (matrix.row + 1, matrix.col + 1, matrix.data)), strict=True)
    edges = [Edge(f"Entry ({i}, {j})", str(i), str(j), x) for i, j, x in entries]
    return Graph(edges, rows, f"a {symmetry} Matrix Market matrix")


def declared_vartype(text: str) -> tuple[str, str | None, int | None]:
    """Return the text as an edge list, with the vartype and number of terms that it declares.

    The vartype and the number are None if the file does not state them.
    """
    if program := _PROGRAM.search(text):
        terms = re.sub(r"^[ \t]*[cp]\b.*", "", text, flags=re.MULTILINE | re.IGNORECASE)
        return terms, "binary", int(program[1]) + int(program[2])
    declared = _VARTYPE.search(text)
    return text, declared[1].lower() if declared else None, None


def is_qoblib(text: str, suffixes: list[str]) -> bool:
    """Return whether the file is a QUBO in QOBLIB's format, which otherwise resembles Gset's."""
    return ".qs" in suffixes or bool(_OFFSET.search(text))


def as_qoblib(graph: Graph, text: str) -> Graph:
    """Read the entries as one triangle of a symmetric Q, whose energy is xᵀQx plus an offset."""
    stated = _OFFSET.search(text)
    offset = meaning(stated[1].strip(" \t,;")) if stated else 0.0
    if type(offset) is not float or not np.isfinite(offset):
        raise ValueError("The file's ObjectiveOffset is not a finite number. Correct that line.")
    pairs = {edge[1:3] for edge in graph.edges}
    for place, first, second, _ in graph.edges:
        if first != second and (second, first) in pairs:
            raise ValueError(
                f"{place} has a pair of nodes that is also listed in the opposite order. A .qs "
                "file must list only one triangle of the matrix."
            )
    edges = [x._replace(weight=x.weight * (1 + (x.first != x.second))) for x in graph.edges]
    how = (
        f"a QUBO in QOBLIB's format, whose off-diagonal entries count twice, stored as {graph.how}"
    )
    return graph._replace(edges=edges, how=how, offset=offset)


def could_be_energies(graph: Graph) -> bool:
    """Return whether the weights could be the energies of a QUBO rather than couplings.

    They could be if their column has a name such as "Q" or "bias". They could also be if the nodes
    are numbered and some rows have i = j, unless the column has a name such as "J" or "coupling".
    """
    if graph.heading is None or _COUPLING.fullmatch(graph.heading):
        return False
    numbered = all(edge.first.isdecimal() and edge.second.isdecimal() for edge in graph.edges)
    has_loops = any(edge.first == edge.second for edge in graph.edges)
    return (numbered and has_loops) or bool(_ENERGY.fullmatch(graph.heading))


def as_model(graph: Graph, vartype: str | None) -> tuple[Any, tuple[str, ...]]:
    """Return the graph's model and the names of its nodes.

    If `vartype` is given, the weights are energies, and the weights of a repeated pair are added.
    """
    weights: dict[tuple[str, str], float] = defaultdict(float)
    for place, *nodes, weight in graph.edges:
        first, second = sorted(nodes)
        if vartype is not None:
            weights[first, second] -= weight
        elif weights.setdefault((first, second), weight) != weight:
            raise ValueError(
                f"{place} repeats the edge between {first!r} and {second!r} with a different "
                "weight. List each pair once, or twice with the same weight."
            )
    names = _nodes([*dict.fromkeys(x for edge in graph.edges for x in edge[1:3])], graph.size)
    index = {name: i for i, name in enumerate(names)}
    pairs = np.array([(index[a], index[b]) for a, b in weights]).reshape(-1, 2).astype(int)
    values, loops = np.array([*weights.values()]), pairs[:, 0] == pairs[:, 1]
    fields = np.bincount(pairs[loops, 0], values[loops], len(names)).astype(float)
    if vartype == "binary":
        operator = Sparse(pairs[~loops], values[~loops], len(names))
        return Model(Binary(), operator, fields, 0.0 - graph.offset), names
    return SparseIsing(pairs[~loops], values[~loops], fields), names


def _nodes(seen: list[str], size: int | None) -> tuple[str, ...]:
    """Return the node names: in numerical order if numbered, or else in order of appearance."""
    numbered = all(name.isdecimal() for name in seen)
    if size is None:
        return tuple(sorted(seen, key=int) if numbered else seen)
    first = 0 if "0" in seen else 1
    if not numbered or max(map(int, seen), default=0) >= first + size:
        raise ValueError(
            f"The first line says that there are {size:,} nodes, so they must be numbered from 1 "
            f"to {size:,}. Renumber the nodes, or correct that line."
        )
    check_memory(
        200 * size, f"A graph of {size:,} nodes", "Check the number of nodes on the first line."
    )
    return tuple(str(k) for k in range(first, first + size))
