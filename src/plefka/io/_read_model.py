"""Reading a model from a file of any supported format."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .._models.potts import Potts
from . import _factors
from ._edges import read_edges
from ._files import naming, read_unzipped
from ._store import is_safetensors, read_saved
from ._text import decode


class Labelled(NamedTuple):
    """A model, with a name for each unit and a label for each of its states."""

    model: Any
    names: tuple[str, ...]
    labels: Sequence[Sequence[str]]


def read_model(
    path: str | os.PathLike, *, evidence: str | os.PathLike | None = None
) -> tuple[Any, tuple[str, ...]]:
    """A model and its units' names, from a saved model, UAI or libDAI file, or an edge list.

    The format is told from the content. Binary variables give a `SparseIsing` in which state 1 is
    +1, and any others a `Potts`. log Z is that of the file's factors. `evidence` is a UAI evidence
    file, whose observations become clamps.
    """
    return read_labelled(path, evidence)[:2]


def read_labelled(path: str | os.PathLike, evidence: str | os.PathLike | None = None) -> Labelled:
    """`read_model`, with the labels."""
    with naming(path):
        content = read_unzipped(path)
        text = "" if is_safetensors(content) else decode(content, None)
        starts = re.finditer(r"^[^\S\n]*([^#\s][^#\n]*)", text, re.MULTILINE)
        first, second, *_ = [*(line[1].split() for line in islice(starts, 2)), [""], [""]]
        is_uai = first[0].upper() in ("MARKOV", "BAYES")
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


def _labelled(model: Any, names: tuple[str, ...] = (), labels: Any = ()) -> Labelled:
    n = len(model.fields)
    if not isinstance(model, Potts):
        labels = [("-1", "+1")] * n
    labels = labels or [[*map(str, range(model.fields.shape[1]))]] * n
    return Labelled(model, names or tuple(str(i + 1) for i in range(n)), labels)
