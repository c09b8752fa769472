"""The reader of models, for every supported file format."""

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
from .._support.options import in_command, option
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
    """A model read from a file, with the names of its units and the labels of their states.

    `read_model` returns this class.

    Attributes:
        model: The model.
        names: The name of each unit.
        coding: For each unit, the labels of its states in order. For a spin, the label of -1 comes
            first.
        reading: A description of how the file was read.
    """

    model: Any
    names: tuple[str, ...] = field(repr=False)
    coding: tuple[Coding, ...] = field(repr=False)
    reading: str = field(default="", repr=False)
    # True if the file held energies, whose signs were flipped to give couplings and fields.
    _of_energies: bool = field(default=False, repr=False, kw_only=True)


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
    r"""Read a model from a factor graph, an edge list, a matrix of couplings or a QUBO file.

    The format is detected from the content, and the file may be compressed.

    - A factor graph in the UAI or libDAI format gives a model whose Z is the sum over all states of
      the product of the factors, with no normalisation. Pairwise factors give a `SparseIsing` (in
      which state 1 is +1) if all variables are binary, and otherwise a `Potts` if its couplings fit
      in memory. Factors of three or more variables, or zeros that forbid a combination of states,
      give a `FactorGraph`.
    - An edge list or a Matrix Market file of couplings gives a `SparseIsing`. An edge from a node
      to itself is that node's field.
    - Energies in dimod's COO format, or in a QUBO file of qbsolv or QOBLIB, give a `Model` of
      `Binary` units if the variables are 0/1, and a `SparseIsing` if they are ±1.
    - A file that `save` wrote gives its model, with the names and labels if it holds a fit. A
      kinetic model must be read with `load` instead.

    Args:
        path: The file to read.
        evidence: A UAI evidence file, for a UAI or libDAI model. Each observed variable is clamped
            to its observed state.
        case: Which case of the evidence file to use, counted from 1, if it has several.
        columns: For an edge list, the two columns of nodes followed by the column of weights, if
            there is one. Give names, or positions counted from 1.
        header: Whether an edge list has a header line, which gives either the column names or the
            numbers of nodes and edges. By default this is detected.
        comments: How to read a # or % that could either start a comment or be part of a node's
            name. True means a comment, and False a name. By default such a line raises an error.
        vartype: What the weights in the file mean. Pass "binary" for energies of 0/1 variables, or
            "spin" for energies of ±1 variables, as in dimod. Pass "couplings" for couplings, which
            have the opposite sign; this is needed only if the file looks like a QUBO.
        decimal: The decimal mark of an edge list, "." or ",". It is needed if the other mark
            separates thousands, or if a number such as 1,310 is ambiguous.
        encoding: The encoding of the file. By default UTF-8, UTF-16 and Windows-1252 are detected.

    Returns:
        A `NamedModel`, which holds the model, the names of its units and the labels of their
            states.

    Raises:
        ValueError: If the file cannot be used, or can be read in more than one way. The message
            says which argument resolves the problem, if one does.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("edges.csv").write_text("source,target,weight\na,b,0.5\nb,c,-2\n")
        >>> found = pf.io.read_model("edges.csv")
        >>> found.names
        ('a', 'b', 'c')
        >>> found.model.edges.tolist(), found.model.couplings.tolist()
        ([[0, 1], [1, 2]], [0.5, -2.0])
    """
    layout = EdgeOptions(
        [columns] if isinstance(columns, str) else columns, header, decimal, comments
    )
    with naming(path):
        check_decimal(decimal)
        if case is not None and evidence is None:
            raise ValueError(
                f"The {option('case')} option chooses among the cases in an evidence file, but "
                f"none was given. Leave it out, or name a file with the {option('evidence')} "
                "option."
            )
        content = read_unzipped(path)
        if not content.strip():
            raise ValueError(
                "The file is empty. It must hold a model, such as an edge list with two nodes and "
                "a weight on each line."
            )
        if is_zip(content):
            raise ValueError(
                "The file is a workbook or a zip archive, from which a model cannot be read. Save "
                "the edge list as CSV."
            )
        decoded = decode(b"" if is_safetensors(content) else content, encoding)
        text = decoded.text
        starts = re.finditer(r"^[^\S\n]*([^#\s][^#\n]*)", text, re.MULTILINE)
        first, second, *_ = [*(line[1].split() for line in islice(starts, 2)), [""], [""]]
        is_uai = re.match(r"(\s*(#|c\b).*\n)*\s*(MARKOV|BAYES)\b", text, re.IGNORECASE)
        is_libdai = len(first) == len(second) == 1 and (first[0] + second[0]).isdecimal()
        if evidence is not None and not (is_uai or is_libdai):
            remedy = option("given", "NAME=STATE") if in_command() else "a clamp"
            raise ValueError(
                "An evidence file can be used only with a UAI or libDAI model. For any other "
                f"model, use {remedy}."
            )
        if not (is_uai or is_libdai or is_safetensors(content)):
            found = _of_graph(text, layout, vartype, Path(os.fspath(path).lower()).suffixes)
            return replace(found, reading=" ".join([found.reading, *decoded.notes_on(found.names)]))
        settings = layout._asdict() | {"vartype": vartype}
        if given := [option(name) for name, value in settings.items() if value is not None]:
            raise ValueError(
                "The file is not an edge list. Leave out the options that apply only to edge "
                f"lists: {', '.join(given)}."
            )
        if text:
            variables, factors = (_factors.read_uai if is_uai else _factors.read_libdai)(text)
    if not text:
        saved = read_saved(path)
        if isinstance(saved.model, KineticIsing):
            remedy = (
                "Simulate it with the command plefka sample."
                if in_command()
                else "Load it with plefka.io.load, and pass it to plefka.stationary."
            )
            raise ValueError(
                f"{os.fspath(path)} holds a kinetic model, which has no log Z. {remedy}"
            )
        named = (saved.fit.names, saved.fit.coding) if saved.fit else ()
        family, n = type(saved.model).__name__, len(saved.model.fields)
        how = f"a saved model ({family}) with {n:,} variables."
        return _labelled(how, saved.model, *named)
    how = f"{len(variables):,} variables and {len(factors):,} factors"
    if evidence is not None:
        with naming(evidence):
            text = decode(read_unzipped(evidence), encoding).text
            seen = _factors.read_evidence(text, variables, case)
        factors, how = factors + seen, f"{how}; the evidence clamps {len(seen):,} of the variables"
    with naming(path):
        model = _factors.as_model(variables, factors)
    labels = [[*map(str, range(states))] for states in variables.values()]
    how = f"a {'UAI' if is_uai else 'libDAI'} file: {how}."
    return _labelled(how, model, tuple(map(str, variables)), labels)


def _of_graph(
    text: str, layout: EdgeOptions, requested: str | None, suffixes: list[str]
) -> NamedModel:
    _refuse_unread_formats(text)
    text, declared, count = _graph.declared_vartype(text)
    is_qoblib = declared is None and _graph.is_qoblib(text, suffixes)
    declared = "binary" if is_qoblib else declared
    stated = declared if requested is None else requested.lower()
    if declared not in (None, stated):
        raise ValueError(
            f"You passed {option('vartype', stated)}, but the file declares the vartype "
            f"{declared!r}. Leave the option out, or correct the file."
        )
    if stated not in (None, "binary", "spin", "couplings"):
        raise ValueError(f"The vartype {stated!r} is not valid. Choose binary, spin or couplings.")
    vartype = None if stated == "couplings" else stated
    if text.lstrip()[:14].lower() == "%%matrixmarket":
        # There is no convention on whether both triangles of a matrix of energies count.
        if vartype is not None:
            raise ValueError(
                "A Matrix Market file is always read as couplings, not as energies. Write energies "
                "in dimod's COO format."
            )
        graph = _graph.read_matrix_market(text)
    else:
        plain = layout.header is None and declared is not None and not is_qoblib
        graph = read_edges(text, layout._replace(header=False) if plain else layout)
    if is_qoblib:
        graph = _graph.as_qoblib(graph, text)
    if stated is None and ({".coo", ".qubo"} & {*suffixes} or _graph.could_be_energies(graph)):
        raise ValueError(
            "The weights could be energies, as in a QUBO, or couplings, which have the opposite "
            f"sign. Pass {option('vartype', 'binary')} for energies of 0/1 variables, "
            f"{option('vartype', 'spin')} for energies of ±1 spins, or "
            f"{option('vartype', 'couplings')} for couplings."
        )
    if count not in (None, len(graph.edges)):
        raise ValueError(
            f"The line that starts with 'p qubo' says that there are {count:,} terms, but "
            f"{len(graph.edges):,} follow. Copy the file again, or correct that line."
        )
    model, names = _graph.as_model(graph, vartype)
    pairs = {frozenset(edge[1:3]) for edge in graph.edges}
    edges = sum(len(pair) - 1 for pair in pairs)
    found = f"{len(names):,} nodes, {edges:,} edges and {len(pairs) - edges:,} fields"
    kind = {"binary": "energies of 0/1 variables", "spin": "energies of ±1 spins"}
    weights = kind.get(vartype or "", "couplings between ±1 spins")
    named = _labelled(f"{graph.how}: {found}. The weights were read as {weights}.", model, names)
    return replace(named, _of_energies=vartype is not None)


def _refuse_unread_formats(text: str) -> None:
    start = re.sub(r"(?m)^\s*(//|%|#).*", "", text[:10_000]).lstrip()
    for name, pattern in _UNREAD.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise ValueError(
                f"The file is in the {name} format, which plefka cannot read. Save a graph as an "
                "edge list, or a Bayesian network as a UAI file."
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
