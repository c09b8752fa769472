"""Conversion of aligned sequences to states: finding the columns, and numbering the letters."""

import string
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._support.options import option
from .._support.summary import indented
from .table import CategoricalTable, listed

GAP = "-"  # state 0 of every alphabet
ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU"}
NOT_RESIDUES = "-.~_"
_NO_INSERTS = str.maketrans("", "", string.ascii_lowercase + ".")


@dataclass(frozen=True, eq=False)
class Alignment(CategoricalTable):
    """A multiple sequence alignment, as a categorical table with one row per sequence.

    `read_alignment` returns this class. A gap is a state like any letter, and is not a missing
    value.

    Attributes:
        states: An int8 array of shape `(sequences, n)`. The gap is state 0, and the letters follow
            in alphabetical order.
        names: The name of each column, which is its entry in `positions` as text.
        coding: For each column, the labels of its states: the gap, followed by the letters.
        notes: Messages that say what was left out or changed, with counts.
        alphabet: "protein" or "rna".
        records: The name of each sequence.
        positions: The position of each column. This is the residue number in the reference sequence
            if one was given. Otherwise the columns are numbered from 1.
        reference: The reference sequence's letter in each column, or None if there is no reference.
        reading: A description of what was read from the file.
        aside: An empty dictionary, because an alignment has no columns that are set aside.
        n_missing: The number of missing values, which is 0 for an alignment.
    """

    alphabet: str
    records: tuple[str, ...]
    positions: tuple[int, ...]
    reference: str | None

    def __repr__(self) -> str:
        sequences, columns = self.states.shape
        return (
            f"<Alignment: {sequences:,} {self.alphabet} sequences, {columns:,} columns"
            f"{indented(self.notes)}>"
        )


class Record(NamedTuple):
    """One sequence as it is written in its file, with its name and the line on which it starts."""

    name: str
    line: int
    text: str


class Columns(NamedTuple):
    """The rule for which characters of a record are alignment columns, rather than inserts.

    The columns are the upper-case letters and dashes if `by_case` is true, or else the positions in
    the mask `marked` if there is one, or else all characters.
    """

    marked: np.ndarray | None = None
    by_case: bool = False

    def of(self, text: str) -> np.ndarray:
        """Return a mask of the characters of `text` that are columns."""
        if self.by_case:
            return ~_is_insert(as_codes(text))
        return np.ones(len(text), bool) if self.marked is None else self.marked


def as_codes(text: str) -> np.ndarray:
    """Return ASCII text as an array of bytes."""
    return np.frombuffer(text.encode(), np.uint8)


def find_columns(records: list[Record], marks: str) -> tuple[np.ndarray, Columns, list[str]]:
    """Return the characters in the alignment's columns, the rule that found them, and notes.

    `marks` is the `#=GC RF` line of a Stockholm file, or empty.
    """
    texts = [record.text for record in records]
    matches = [text.translate(_NO_INSERTS) for text in texts]
    lengths, match_lengths = ([len(text) for text in x] for x in (texts, matches))
    even = len(set(lengths)) == 1
    # Lower case and "." usually mark inserts. They do not in a file that is all in lower case, or
    # in one that writes "." for every gap.
    by_case = not marks and any(text.strip(GAP) for text in matches)
    if by_case and even:
        inserts = _is_insert(_stacked(texts))
        by_chance = len(set(match_lengths)) == 1 and not any("." in text for text in texts)
        by_case = by_chance or bool((inserts == inserts[:1]).all())
    elif by_case:
        by_case = _commonest(match_lengths)[1] >= _commonest(lengths)[1]
    _check_lengths(records, match_lengths if by_case else lengths, by_case and matches != texts)
    if marks and len(marks) != lengths[0]:
        raise ValueError(
            f"The #=GC RF line has {len(marks)} columns, but the sequences have {lengths[0]}. "
            "Correct or remove that line."
        )
    rule = Columns(~np.isin(as_codes(marks), as_codes(NOT_RESIDUES)) if marks else None, by_case)
    codes = _stacked(matches if by_case else texts)
    codes = codes if rule.marked is None else codes[:, rule.marked]
    residues = sum(len(text) - sum(map(text.count, NOT_RESIDUES)) for text in texts)
    inserted = residues - np.count_nonzero(~np.isin(codes, as_codes(NOT_RESIDUES)))
    lower = np.count_nonzero(_is_insert(codes) & (codes != ord(".")))
    where = "outside the columns marked by the RF line" if marks else "in lower case"
    notes = [f"Left out {inserted:,} inserted residues, which are {where}."] if inserted else []
    notes += [f"Read {lower:,} lower-case letters as upper case."] if lower else []
    return codes, rule, notes


def _stacked(texts: list[str]) -> np.ndarray:
    return as_codes("".join(texts)).reshape(len(texts), -1)


def _is_insert(codes: np.ndarray) -> np.ndarray:
    return ((codes >= ord("a")) & (codes <= ord("z"))) | (codes == ord("."))


def _commonest(lengths: list[int]) -> tuple[int, int]:
    return Counter(lengths).most_common(1)[0]


def _check_lengths(records: list[Record], lengths: list[int], without_inserts: bool) -> None:
    usual, count = _commonest(lengths)
    if count == len(records):
        return
    odd = [
        f"{record.name!r} on line {record.line} has {length}"
        for record, length in zip(records, lengths, strict=True)
        if length != usual
    ]
    facts = (
        f"{count:,} of {len(records):,} records have {usual} columns"
        f"{' without their inserts' if without_inserts else ''}, but {listed(odd)}"
    )
    if count < 0.9 * len(records) and not any(GAP in r.text or "." in r.text for r in records):
        raise ValueError(
            f"The sequences are not aligned: they have no gaps, and their lengths differ. {facts}. "
            "Align them first, for example with MAFFT or hmmalign."
        )
    raise ValueError(
        f"The records are of unequal length: {facts}. Correct or remove the records that differ, "
        "or align the sequences again."
    )


def to_states(codes: np.ndarray, alphabet: str | None) -> tuple[np.ndarray, str, list[str]]:
    """Return the state of each character, the alphabet, and notes.

    If `alphabet` is None, it is detected from the letters.
    """
    totals = np.sum([np.bincount(x.ravel(), minlength=128) for x in np.array_split(codes, 16)], 0)
    counts: Counter[str] = Counter()
    for code in np.flatnonzero(totals):
        counts[chr(code).upper()] += int(totals[code])
    letters = Counter({x: count for x, count in counts.items() if x not in NOT_RESIDUES})
    if not letters:
        raise ValueError(
            "The alignment's columns hold only gaps. The file must hold aligned protein or RNA "
            "sequences."
        )
    if alphabet is None:
        bases = sum(letters[base] for base in "ACGTUN")
        alphabet = "rna" if bases >= 0.9 * letters.total() else "protein"
    known = {letter: state for state, letter in enumerate(ALPHABETS[alphabet])}
    notes = []
    if alphabet == "rna" and letters["T"]:
        known["T"] = known["U"]
        notes.append(f"Read every T as U ({letters['T']:,} letters).")
    other = Counter({x: count for x, count in letters.items() if x not in known})
    kinds = listed([f"{letter}: {count:,}" for letter, count in other.most_common()])
    if other.total() > letters.total() / 2:
        raise ValueError(
            f"Most of the letters are not in the {alphabet} alphabet ({kinds}). Check the file and "
            f"the {option('alphabet')} option."
        )
    if other:
        notes.append(f"Read {other.total():,} ambiguous or unusual letters as gaps ({kinds}).")
    lookup = np.array([known.get(chr(code).upper(), 0) for code in range(128)], np.int8)
    return lookup[codes], alphabet, notes
