"""Numbering an alignment's columns by the residues of one sequence."""

import os
import re
from pathlib import Path

import numpy as np

from .._data.alignment import NOT_RESIDUES, Columns, Record, as_codes
from .._data.table import listed
from ._files import naming, read_unzipped
from ._sequences import split_records

_RANGE = re.compile(r"(.*)/(\d+)-(\d+)")
_NO_GAPS = str.maketrans("", "", NOT_RESIDUES)
_CANDIDATES = 50  # the records that share most words with a reference, and are aligned to it
_WORD = {"protein": 3, "rna": 7}
_LEAST_IDENTITY = {"protein": 0.4, "rna": 0.7}  # unrelated sequences reach about 0.25 and 0.6


def number_columns(
    reference: str | os.PathLike, records: list[Record], rule: Columns, alphabet: str
) -> tuple[np.ndarray, list[int], str, str]:
    """The columns where the reference has a residue, its numbers and letters there, and a note."""
    name = os.fspath(reference)
    named = [r for r in records if r.name == name] or [
        r for r in records if r.name.rpartition("/")[0] == name != ""
    ]
    if len({record.text for record in named}) > 1:
        places = listed([f"{record.name!r} on line {record.line}" for record in named])
        raise ValueError(f"Several records match {name!r}: {places}. Name one, or give a file.")
    if named:
        target = guide = named[0]
        indices, how = np.arange(len(_residues(guide, alphabet))), ""
    elif Path(name).is_file():
        target = _read_one(name)
        guide, indices, how = _nearest(_residues(target, alphabet), records, alphabet)
    else:
        raise ValueError(
            f"The reference {name!r} is neither a record nor a file. Give a FASTA file of one "
            f"sequence, or a name such as {records[0].name!r}."
        )
    by_character = np.full(len(guide.text), -1)
    by_character[~np.isin(as_codes(guide.text), as_codes(NOT_RESIDUES))] = indices
    by_column = by_character[rule.of(guide.text)]
    kept, letters = np.flatnonzero(by_column >= 0), _residues(target, alphabet)
    span = _RANGE.fullmatch(target.name)
    first = int(span[2]) if span and int(span[2]) <= int(span[3]) else 1
    note = (
        f"Numbered the columns by {target.name!r}, from residue {first}{how}. Left out "
        f"{len(by_column) - len(kept):,} columns in which it has no residue."
    )
    numbers = (first + by_column[kept]).tolist()
    return kept, numbers, "".join(letters[i] for i in by_column[kept]), note


def _residues(record: Record, alphabet: str) -> str:
    letters = record.text.translate(_NO_GAPS).upper()
    return letters.replace("T", "U") if alphabet == "rna" else letters


def _read_one(path: str) -> Record:
    with naming(path):
        records = split_records(read_unzipped(path), None)[0]
        if len(records) != 1 or not records[0].text.translate(_NO_GAPS):
            raise ValueError("A reference file must hold one sequence. Give it just that one.")
    return records[0]


def _nearest(target: str, records: list[Record], alphabet: str) -> tuple[Record, np.ndarray, str]:
    """The record most like the target, and for each of its residues the target's index, or -1."""
    from Bio.Align import PairwiseAligner

    def words(text: str) -> set[str]:
        return {text[i : i + _WORD[alphabet]] for i in range(len(text) - _WORD[alphabet] + 1)}

    # Ends are free, since the reference may be a whole chain and the family one of its domains.
    aligner = PairwiseAligner(match_score=3, mismatch_score=-1, open_gap_score=-8)
    aligner.extend_gap_score, aligner.end_gap_score = -1, 0
    wanted = words(target)
    sequences = {text: record for record in records[::-1] if (text := _residues(record, alphabet))}
    likely = sorted(sequences, key=lambda text: -len(words(text) & wanted))[:_CANDIDATES]
    best = max(likely, key=lambda text: aligner.score(text, target))
    own, theirs = aligner.align(best, target)[0].indices
    indices = theirs[own >= 0]
    same = sum(i >= 0 and letter == target[i] for letter, i in zip(best, indices, strict=True))
    identity = same / min(len(best), len(target))
    if identity < _LEAST_IDENTITY[alphabet]:
        raise ValueError(
            f"The reference is only {identity:.0%} identical to the nearest record, too little to "
            "number the columns by. Check the file, or add the sequence to the alignment."
        )
    guide = sequences[best]
    return guide, indices, f", by way of the record {guide.name!r} ({identity:.0%} identical)"
