"""Weighted graphs as models: couplings, or the energies of dimod and qbsolv."""

import functools
import io
import re
import unicodedata
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .._data.cells import meaning
from .._models.model import Model
from .._models.sparse import SparseIsing
from .._support.memory import check_memory
from ..operators import Sparse
from ..units import Binary

_VARTYPE = re.compile(r"""^[ \t"]*#.*?vartype *[:=] *(\w+)""", re.MULTILINE | re.IGNORECASE)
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


def node_name(cell: str) -> str:
    """One spelling for each name, and for each whole number."""
    cell = unicodedata.normalize("NFC", cell)
    value: Any = meaning(cell)
    whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return str(int(value)) if whole else cell


def read_matrix_market(text: str) -> Graph:
    """A real, square matrix whose two triangles agree wherever both have an entry."""
    import scipy.io
    import scipy.sparse

    # SciPy would read 0,5 as 0, and so too 0.5 under a banner that says integer.
    content = re.sub(r"(?i)integer", "real", text.lstrip(), count=1).replace(",", ".")
    stream = functools.partial(io.BytesIO, f"{content}\n".encode())
    try:
        rows, columns, count, _, field, symmetry = scipy.io.mminfo(stream())
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Its Matrix Market header is faulty: {error} Correct it.") from None
    if rows != columns or field == "complex" or symmetry == "skew-symmetric":
        fault = f"{rows} × {columns}" if rows != columns else f"{field} and {symmetry}"
        raise ValueError(f"Its matrix is {fault}. Couplings must be square, real and symmetric.")
    check_memory(200.0 * (rows + count), f"A matrix of {count:,} entries", "Correct its header.")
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
        return Model(Binary(), Sparse(pairs[~loops], values[~loops], len(names)), fields), names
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
