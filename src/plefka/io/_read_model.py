"""Reading a model from a file of any supported format."""

import os
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .._data.table import Coding
from .._models.base import system_of
from . import _factors
from ._edges import read_edges
from ._files import naming, read_unzipped
from ._store import is_safetensors, read_saved
from ._text import decode


@dataclass(frozen=True, eq=False)
class NamedModel:
    """The result of `read_model`.

    Attributes:
        model: The model.
        names: The name of each unit.
        coding: For each unit, the labels of its states in order; for a spin, -1 comes first.
    """

    model: Any
    names: tuple[str, ...] = field(repr=False)
    coding: tuple[Coding, ...] = field(repr=False)


def read_model(path: str | os.PathLike, *, evidence: str | os.PathLike | None = None) -> NamedModel:
    """Read a saved model, a UAI or libDAI file, or an edge list.

    The format is told from the content. Pairs of binary variables give a `SparseIsing` in which
    state 1 is +1, and pairs of any others a `Potts`. Larger factors, or zeros that forbid a
    combination, give a `FactorGraph`. log Z is that of the file's factors. `evidence` is a UAI
    evidence file, whose observations become clamps.
    """
    with naming(path):
        content = read_unzipped(path)
        text = "" if is_safetensors(content) else decode(content, None)
        starts = re.finditer(r"^[^\S\n]*([^#\s][^#\n]*)", text, re.MULTILINE)
        first, second, *_ = [*(line[1].split() for line in islice(starts, 2)), [""], [""]]
        is_uai = re.match(r"(\s*(#|c\b).*\n)*\s*(MARKOV|BAYES)\b", text, re.IGNORECASE)
        is_libdai = len(first) == len(second) == 1 and first[0].isdecimal()
        if is_uai or is_libdai:
            variables, factors = (_factors.read_uai if is_uai else _factors.read_libdai)(text)
        elif evidence is not None:
            raise ValueError("Evidence goes with UAI and libDAI files. Leave it out.")
        elif not is_safetensors(content):
            return _labelled(*read_edges(text))
    if not text:
        saved = read_saved(path)
        return _labelled(saved.model, *((saved.fit.names, saved.fit.coding) if saved.fit else ()))
    if evidence is not None:
        with naming(evidence):
            factors += _factors.read_evidence(decode(Path(evidence).read_bytes(), None), variables)
    with naming(path):
        model = _factors.as_model(variables, factors)
    labels = [[*map(str, range(states))] for states in variables.values()]
    return _labelled(model, tuple(map(str, variables)), labels)


def _labelled(model: Any, names: tuple[str, ...] = (), labels: Any = ()) -> NamedModel:
    n = len(model.fields)
    table = system_of(model).law.table()
    if table is None:
        labels = labels or [()] * n
    elif table.states is None or table.states.ndim > 2:
        labels = labels or [[*map(str, range(k))] for k in system_of(model).links.sides(table)]
    elif not labels:
        rows, which = np.unique(np.asarray(table.states), axis=0, return_inverse=True)
        texts = [tuple(dict.fromkeys(f"{x:g}" for x in row)) for row in rows]
        labels = [texts[k] for k in which]
    names = names or tuple(str(i + 1) for i in range(n))
    return NamedModel(model, names, tuple(map(tuple, labels)))
