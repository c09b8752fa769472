"""Reading a model from a file of any supported format."""

import os
import re
from itertools import islice
from pathlib import Path

from .._models.ising import Ising
from .._models.sparse import SparseIsing
from . import _factors
from ._edges import read_edges
from ._files import naming, read_unzipped
from ._store import is_safetensors, load_either
from ._text import decode


def read_model(
    path: str | os.PathLike, *, evidence: str | os.PathLike | None = None
) -> tuple[Ising | SparseIsing, tuple[str, ...]]:
    """A model and its spins' names, from a saved model, UAI or libDAI file, or an edge list.

    The format is told from the content. State 1 of a variable is +1, and log Z is that of the
    file's factors. `evidence` is a UAI evidence file, whose observations become clamps.
    """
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
            return read_edges(text)
    if not text:
        model, fit = load_either(path)
        return model, fit.names if fit else tuple(str(i + 1) for i in range(model.fields.size))
    if evidence is not None:
        with naming(evidence):
            factors += _factors.read_evidence(decode(Path(evidence).read_bytes(), None), variables)
    with naming(path):
        return _factors.as_model(variables, factors), tuple(map(str, variables))
