"""Weighted graphs as models: couplings, or the energies of dimod and qbsolv."""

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

_ENTRY_COST = 750.0  # bytes, up to the finished model
_VARTYPE = re.compile(r"""^[ \t"]*#.*?vartype *[:=] *(\w+)""", re.MULTILINE | re.IGNORECASE)
_OFFSET = re.compile(r"^# *ObjectiveOffset\b(.*)", re.MULTILINE | re.IGNORECASE)
_COUPLING = re.compile(r"[jw]\W?(_?i,?j\W?)?|.*(weight|coupling|strength).*", re.IGNORECASE)
_ENERGY = re.compile(r"q\W?(_?i,?j\W?)?|.*(qubo|bias|energy|quadratic).*", re.IGNORECASE)
_PROGRAM = re.compile(r"^[ \t]*p\s+qubo\s+\S+\s+\d+\s+(\d+)\s+(\d+)\s*$", re.MULTILINE | re.I)


class Edge(NamedTuple):
    """A term of the model. If its two nodes are the same, it is a field."""

    place: str  # for messages
    first: str
    second: str
    weight: float


class Graph(NamedTuple):
    """The edges; the number of nodes, if the file states it; and how it was read."""

    edges: list[Edge]
    size: int | None
    how: str
    heading: str | None = None  # of an edge list's weights; empty if it has them, but no header
    offset: float = 0.0  # a constant energy


def node_names(cells: Collection[str]) -> dict[str, str]:
    """Map each cell to the name of its node or unit.

    Names are text, so 01, 1 and 1E0 differ. Only where all of them are whole numbers as programs
    print them are 7, 7.0 and 7.000e+00 one name.
    """
    names = {cell: as_name(cell) for cell in cells}
    if all(name.removeprefix("-").isdecimal() for name in names.values()):
        return names
    return {x: unicodedata.normalize("NFC", x) for x in cells}


def read_matrix_market(text: str) -> Graph:
    """A real, square matrix whose two triangles agree wherever both have an entry."""
    import scipy.io
    import scipy.sparse

    # SciPy would read 0,5 as 0, and so too 0.5 under a banner that says integer.
    content = re.sub(r"(?i)\A(.*?)(unsigned-)?integer", r"\1real", text.lstrip())
    content = content.replace(",", ".")
    stream = functools.partial(io.BytesIO, f"{content}\n".encode())
    try:
        rows, columns, count, layout, field, symmetry = scipy.io.mminfo(stream())
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Its Matrix Market header is faulty: {error} Correct it.") from None
    if rows != columns or field == "complex" or symmetry == "skew-symmetric":
        fault = f"{rows} × {columns}" if rows != columns else f"{field} and {symmetry}"
        raise ValueError(f"Its matrix is {fault}. Couplings must be square, real and symmetric.")
    job = f"A matrix of {count:,} entries"
    mirrored = 1 + (symmetry != "general" and layout == "coordinate")
    check_memory(
        _ENTRY_COST * count * mirrored + 200.0 * rows,
        job,
        "Use a smaller one, or correct its header.",
    )
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(stream(), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Its entries do not fit its header: {error} Correct it.") from None
    if not np.isfinite(matrix.data).all():
        raise ValueError("Its matrix has an entry that is not finite. Correct it.")
    entries = zip(*(x.tolist() for x in (matrix.row + 1, matrix.col + 1, matrix.data)), strict=True)
    edges = [Edge(f"Entry ({i}, {j})", str(i), str(j), x) for i, j, x in entries]
    return Graph(edges, rows, f"a {symmetry} Matrix Market matrix")


def declared_vartype(text: str) -> tuple[str, str | None, int | None]:
    """The text as an edge list, the variables that it declares, and its count of terms."""
    if program := _PROGRAM.search(text):
        terms = re.sub(r"^[ \t]*[cp]\b.*", "", text, flags=re.MULTILINE | re.IGNORECASE)
        return terms, "binary", int(program[1]) + int(program[2])
    declared = _VARTYPE.search(text)
    return text, declared[1].lower() if declared else None, None


def is_qoblib(text: str, suffixes: list[str]) -> bool:
    """Whether this is a QUBO in QOBLIB's format, which otherwise looks like Gset's."""
    return ".qs" in suffixes or bool(_OFFSET.search(text))


def as_qoblib(graph: Graph, text: str) -> Graph:
    """Read the entries as one triangle of a symmetric Q, whose energy is xᵀQx plus an offset."""
    stated = _OFFSET.search(text)
    offset = meaning(stated[1].strip(" \t,;")) if stated else 0.0
    if type(offset) is not float or not np.isfinite(offset):
        raise ValueError("Its ObjectiveOffset is no finite number. Correct that line.")
    pairs = {edge[1:3] for edge in graph.edges}
    for place, first, second, _ in graph.edges:
        if first != second and (second, first) in pairs:
            raise ValueError(f"{place} has its mirror image too. In a .qs file, list one triangle.")
    edges = [x._replace(weight=x.weight * (1 + (x.first != x.second))) for x in graph.edges]
    how = f"QOBLIB's QUBO, whose entries off the diagonal count twice, in {graph.how}"
    return graph._replace(edges=edges, how=how, offset=offset)


def could_be_energies(graph: Graph) -> bool:
    """Whether its weights are named as a QUBO's are, or it is written as QUBOs are.

    That is in rows of i, j and a number, some with i = j, and no header that says "couplings".
    """
    if graph.heading is None or _COUPLING.fullmatch(graph.heading):
        return False
    numbered = all(edge.first.isdecimal() and edge.second.isdecimal() for edge in graph.edges)
    has_loops = any(edge.first == edge.second for edge in graph.edges)
    return (numbered and has_loops) or bool(_ENERGY.fullmatch(graph.heading))


def as_model(graph: Graph, vartype: str | None) -> tuple[Any, tuple[str, ...]]:
    """The model and its nodes' names. With a `vartype`, weights are energies, and repeats add."""
    weights: dict[tuple[str, str], float] = defaultdict(float)
    for place, *nodes, weight in graph.edges:
        first, second = sorted(nodes)
        if vartype is not None:
            weights[first, second] -= weight
        elif weights.setdefault((first, second), weight) != weight:
            raise ValueError(
                f"{place} repeats the edge between {first!r} and {second!r} with another "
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
    """Numbered nodes in their order, and named ones as they first appear."""
    numbered = all(name.isdecimal() for name in seen)
    if size is None:
        return tuple(sorted(seen, key=int) if numbered else seen)
    first = 0 if "0" in seen else 1
    if not numbered or max(map(int, seen), default=0) >= first + size:
        raise ValueError(f"The first line announces {size:,} nodes. Number them from 1 to that.")
    check_memory(200 * size, f"A graph of {size:,} nodes", "Correct the count on its first line.")
    return tuple(str(k) for k in range(first, first + size))
