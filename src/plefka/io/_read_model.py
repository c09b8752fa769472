"""Reading a model from a file of any supported format."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .._data.numbers import check_decimal
from .._data.table import Coding
from .._models.kinetic_ising import KineticIsing
from . import _factors, _graph
from ._edges import EdgeOptions, read_edges
from ._files import naming, read_unzipped, without_collection
from ._source import is_zip
from ._store import read_saved
from ._tensors import is_safetensors
from ._text import decode

_UNREAD = {
    "BIF": r"network\b[^{}\n]*\s*\{\s*(\}|property)|variable\s+\S+\s*\{\s*type",
    "Hugin": r"net\s*\{",
    "GML": r"(Creator .*\s+)?(Version .*\s+)?graph\s*\[",
    "DOT": r'(strict\s+)?(di)?graph(\s+"[^"]*"|\s+\w+)?\s*\{(?![\'}])',
    "JSON": r"\{|\[\s*[\[{]",
    "XML": r"<",
    "Pajek": r"\*(vertices|network)",
}


@dataclass(frozen=True, eq=False)
class NamedModel:
    """The result of `read_model`.

    Attributes:
        model: The model.
        names: The name of each unit.
        coding: For each unit, the labels of its states in order; for a spin, -1 comes first.
        reading: How the file was read.
    """

    model: Any
    names: tuple[str, ...] = field(repr=False)
    coding: tuple[Coding, ...] = field(repr=False)
    reading: str = field(default="", repr=False)
    _of_energies: bool = field(default=False, repr=False, kw_only=True)  # so its signs were flipped


@without_collection()
def read_model(
    path: str | os.PathLike,
    *,
    evidence: str | os.PathLike | None = None,
    case: int | None = None,
    columns: Sequence[str] | None = None,
    header: bool | None = None,
    comments: bool | None = None,
    vartype: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> NamedModel:
    """Read a saved model, a UAI, libDAI, Matrix Market, COO or QUBO file, or an edge list.

    The format is told from the content. Pairs of binary variables give a `SparseIsing` in which
    state 1 is +1, and pairs of any others a `Potts`. Larger factors, or zeros that forbid a
    combination, give a `FactorGraph`. log Z is that of the file's factors. A QUBO gives a `Model`
    of `Binary` units.

    Args:
        path: The file.
        evidence: A UAI evidence file, whose observations become clamps.
        case: Which of its cases, from 1, if it has several.
        columns: Of an edge list, those of the two nodes and then of the weight: names or numbers.
        header: Whether an edge list starts with names or counts; detected by default.
        comments: Whether a # or % that could be part of a node's name starts a comment.
        vartype: "binary" or "spin" if the weights are energies of 0/1 or ±1 variables, as in dimod;
            "couplings" if they are not, though the file looks like a QUBO.
        decimal: "." or ",", for an edge list in which the other groups thousands.
        encoding: By default UTF-8, UTF-16 or Windows-1252 is detected.
    """
    layout = EdgeOptions(
        [columns] if isinstance(columns, str) else columns, header, decimal, comments
    )
    with naming(path):
        check_decimal(decimal)
        if case is not None and evidence is None:
            raise ValueError("--case picks a case of the evidence. Give --evidence too.")
        content = read_unzipped(path)
        if not content.strip():
            raise ValueError(
                "The file is empty. Give it a model, or two nodes and a weight a line."
            )
        if is_zip(content):
            raise ValueError("It is a workbook or a zip archive. Save the edge list as CSV.")
        decoded = decode(b"" if is_safetensors(content) else content, encoding)
        text = decoded.text
        starts = re.finditer(r"^[^\S\n]*([^#\s][^#\n]*)", text, re.MULTILINE)
        first, second, *_ = [*(line[1].split() for line in islice(starts, 2)), [""], [""]]
        is_uai = re.match(r"(\s*(#|c\b).*\n)*\s*(MARKOV|BAYES)\b", text, re.IGNORECASE)
        is_libdai = len(first) == len(second) == 1 and (first[0] + second[0]).isdecimal()
        if evidence is not None and not (is_uai or is_libdai):
            raise ValueError(
                "An evidence file goes with UAI and libDAI files. For any other model, use --given "
                "NAME=STATE, or in Python a clamp."
            )
        if not (is_uai or is_libdai or is_safetensors(content)):
            found = _of_graph(text, layout, vartype, Path(os.fspath(path).lower()).suffixes)
            return replace(found, reading=" ".join([found.reading, *decoded.notes_on(found.names)]))
        if any(option is not None for option in (*layout, vartype)):
            raise ValueError(
                "It is no edge list. Leave out --columns, "
                "--header, --comments, --decimal and --vartype."
            )
        if text:
            variables, factors = (_factors.read_uai if is_uai else _factors.read_libdai)(text)
    if not text:
        saved = read_saved(path)
        if isinstance(saved.model, KineticIsing):
            raise ValueError(
                f"{os.fspath(path)} holds a kinetic model, which has no log Z. Run it with plefka "
                "sample; or in Python, use io.load and stationary."
            )
        named = (saved.fit.names, saved.fit.coding) if saved.fit else ()
        how = f"a saved {type(saved.model).__name__}: {len(saved.model.fields):,} units."
        return _labelled(how, saved.model, *named)
    how = f"{len(variables):,} variables and {len(factors):,} factors"
    if evidence is not None:
        with naming(evidence):
            text = decode(read_unzipped(evidence), encoding).text
            seen = _factors.read_evidence(text, variables, case)
        factors, how = factors + seen, f"{how}, with {len(seen):,} observed"
    with naming(path):
        model = _factors.as_model(variables, factors)
    labels = [[*map(str, range(states))] for states in variables.values()]
    how = f"a {'UAI' if is_uai else 'libDAI'} file: {how}."
    return _labelled(how, model, tuple(map(str, variables)), labels)


def _of_graph(
    text: str, layout: EdgeOptions, option: str | None, suffixes: list[str]
) -> NamedModel:
    _refuse_unread_formats(text)
    text, declared, count = _graph.declared_vartype(text)
    is_qoblib = declared is None and _graph.is_qoblib(text, suffixes)
    declared = "binary" if is_qoblib else declared
    stated = declared if option is None else option.lower()
    if stated not in (None, "binary", "spin", "couplings") or declared not in (None, stated):
        said = f", and the file says {declared!r}" if declared not in (None, stated) else ""
        raise ValueError(f"The vartype is {stated!r}{said}. Choose binary, spin or couplings.")
    vartype = None if stated == "couplings" else stated
    if text.lstrip()[:14].lower() == "%%matrixmarket":
        if vartype is not None:  # whether both triangles count is not agreed on
            raise ValueError("Matrix Market files hold couplings. Write energies as dimod's COO.")
        graph = _graph.read_matrix_market(text)
    else:
        plain = layout.header is None and declared is not None and not is_qoblib
        graph = read_edges(text, layout._replace(header=False) if plain else layout)
    if is_qoblib:
        graph = _graph.as_qoblib(graph, text)
    if stated is None and ({".coo", ".qubo"} & {*suffixes} or _graph.could_be_energies(graph)):
        raise ValueError(
            "Its weights could be energies, as in a QUBO, or couplings, which have the opposite "
            "sign. Give --vartype binary or --vartype spin for energies of 0/1 or ±1 variables, "
            "or --vartype couplings."
        )
    if count not in (None, len(graph.edges)):
        raise ValueError(
            f"Its p line announces {count:,} terms, but {len(graph.edges):,} follow. Copy the file "
            "again, or correct that line."
        )
    model, names = _graph.as_model(graph, vartype)
    pairs = {frozenset(edge[1:3]) for edge in graph.edges}
    edges = sum(len(pair) - 1 for pair in pairs)
    found = f"{len(names):,} nodes, {edges:,} edges and {len(pairs) - edges:,} fields"
    kind = {"binary": "energies of 0/1 variables", "spin": "energies of ±1 spins"}
    weights = kind.get(vartype or "", "couplings of ±1 spins")
    named = _labelled(f"{graph.how}: {found}, as {weights}.", model, names)
    return replace(named, _of_energies=vartype is not None)


def _refuse_unread_formats(text: str) -> None:
    start = re.sub(r"(?m)^\s*(//|%|#).*", "", text[:10_000]).lstrip()
    for name, pattern in _UNREAD.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise ValueError(
                f"It is in the {name} format, which is not read. Write a graph as an edge list, "
                "and a Bayesian network as a UAI file."
            )


def _labelled(how: str, model: Any, names: tuple[str, ...] = (), labels: Any = ()) -> NamedModel:
    n = len(model.fields)
    table = model.units.state_table(model.fields, model.beta)
    if table is None:
        labels = labels or [()] * n
    elif table.states is None or table.states.ndim > 2:
        labels = labels or [[*map(str, range(k))] for k in model.operator.state_counts(table)]
    elif not labels:
        rows, which = np.unique(np.asarray(table.states), axis=0, return_inverse=True)
        texts = [tuple(dict.fromkeys(f"{x:g}" for x in row)) for row in rows]
        labels = [texts[k] for k in which.ravel()]
    names = names or tuple(str(i + 1) for i in range(n))
    return NamedModel(model, names, tuple(map(tuple, labels)), how)
