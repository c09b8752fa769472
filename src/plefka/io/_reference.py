"""Numbering of an alignment's columns by the residues of a reference sequence."""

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
# The number of records that are aligned to a reference from a separate file. They are the records
# with which it shares the most k-mers, whose lengths are in `_WORD`.
_CANDIDATES = 50
_WORD = {"protein": 3, "rna": 7}
# Unrelated sequences reach an identity of about 0.25 (protein) or 0.6 (RNA) by chance.
_LEAST_IDENTITY = {"protein": 0.4, "rna": 0.7}


def number_columns(
    reference: str | os.PathLike, records: list[Record], rule: Columns, alphabet: str
) -> tuple[np.ndarray, list[int], str, str]:
    """Find the columns in which the reference has a residue.

    Return the indices of those columns, the reference's residue numbers and letters in them, and a
    note for the user.
    """
    name = os.fspath(reference)
    named = [r for r in records if r.name == name] or [
        r for r in records if r.name.rpartition("/")[0] == name != ""
    ]
    if len({record.text for record in named}) > 1:
        places = listed([f"{record.name!r} on line {record.line}" for record in named])
        raise ValueError(
            f"Several records match the reference {name!r}: {places}. Give the full name of one, "
            "or a FASTA file that holds the sequence."
        )
    if named:
        target = guide = named[0]
        indices, how = np.arange(len(_residues(guide, alphabet))), ""
    elif Path(name).is_file():
        target = _read_one(name)
        guide, indices, how = _nearest(_residues(target, alphabet), records, alphabet)
    else:
        raise ValueError(
            f"The reference {name!r} is neither a record of the alignment nor a file. Give a FASTA "
            f"file with one sequence, or the name of a record, such as {records[0].name!r}."
        )
    by_character = np.full(len(guide.text), -1)
    by_character[~np.isin(as_codes(guide.text), as_codes(NOT_RESIDUES))] = indices
    by_column = by_character[rule.of(guide.text)]
    kept, letters = np.flatnonzero(by_column >= 0), _residues(target, alphabet)
    span = _RANGE.fullmatch(target.name)
    first = int(span[2]) if span and int(span[2]) <= int(span[3]) else 1
    note = (
        f"Numbered the columns by the residues of {target.name!r} (which start at {first}){how}. "
        f"Left out {len(by_column) - len(kept):,} columns in which the reference has no residue."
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
            raise ValueError("A reference file must hold exactly one sequence.")
    return records[0]


def _nearest(target: str, records: list[Record], alphabet: str) -> tuple[Record, np.ndarray, str]:
    """Find the record that is most similar to `target`, and align the two.

    Return the record, the index in `target` of each of its residues (-1 for none), and text for the
    note.
    """
    from Bio.Align import PairwiseAligner

    def words(text: str) -> set[str]:
        return {text[i : i + _WORD[alphabet]] for i in range(len(text) - _WORD[alphabet] + 1)}

    # End gaps cost nothing, because the reference may be a whole chain while the family covers only
    # one of its domains.
    aligner = PairwiseAligner(match_score=3, mismatch_score=-1, open_gap_score=-8)
    aligner.extend_gap_score, aligner.end_gap_score = -1, 0
    wanted = words(target)
    sequences = {text: record for record in records[::-1] if (text := _residues(record, alphabet))}
    likely = sorted(sequences, key=lambda text: -len(words(text) & wanted))[:_CANDIDATES]
    best = max(likely, key=lambda text: aligner.score(text, target))
    in_record, in_target = aligner.align(best, target)[0].indices
    indices = in_target[in_record >= 0]
    same = sum(i >= 0 and letter == target[i] for letter, i in zip(best, indices, strict=True))
    identity = same / min(len(best), len(target))
    if identity < _LEAST_IDENTITY[alphabet]:
        raise ValueError(
            f"The reference is only {identity:.0%} identical to the nearest record, which is too "
            "little to number the columns reliably. Check the reference file, or add its sequence "
            "to the alignment."
        )
    guide = sequences[best]
    how = f", after aligning it to the record {guide.name!r} ({identity:.0%} identical)"
    return guide, indices, how
