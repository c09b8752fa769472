"""Reading a multiple sequence alignment."""

import os

import numpy as np

from .._data.alignment import ALPHABETS, Alignment, find_columns, to_states
from .._data.table import distinct_rows
from ._files import naming, read_unzipped, without_collection
from ._reference import number_columns
from ._sequences import split_records


def read_alignment(
    path: str | os.PathLike,
    *,
    reference: str | os.PathLike | None = None,
    alphabet: str | None = None,
    drop_duplicates: bool = False,
    encoding: str | None = None,
) -> Alignment:
    """Read aligned protein or RNA sequences: FASTA, A2M, A3M, Stockholm or one sequence a line.

    Inserts are left out and ambiguous letters become gaps; the result's `notes` count them.
    A file that cannot be used raises `ValueError`.

    Args:
        path: The file, compressed or not, whose format is told from its content.
        reference: A record's name, or a FASTA file of one sequence. Only the columns in which it
            has a residue are kept, and they take its residue numbers.
        alphabet: "protein" or "rna"; detected by default.
        drop_duplicates: Keep only the first of the sequences that are the same in every column.
        encoding: By default UTF-8, UTF-16 or Windows-1252 is detected.
    """
    return read_family(path, reference, alphabet, drop_duplicates, encoding)[0]


@without_collection()
def read_family(
    path: str | os.PathLike,
    reference: str | os.PathLike | None,
    alphabet: str | None,
    drop_duplicates: bool,
    encoding: str | None,
) -> tuple[Alignment, np.ndarray]:
    """`read_alignment`, and for each of the file's columns whether it was kept."""
    if alphabet is not None and alphabet not in ALPHABETS:
        raise ValueError(f"There is no alphabet {alphabet!r}. Choose protein or rna.")
    with naming(path):
        records, marks, notes = split_records(read_unzipped(path), encoding, reference)
        if len(records) < 2 or not any(record.text for record in records):
            held = "one sequence" if any(record.text for record in records) else "no sequences"
            raise ValueError(f"It holds {held}. Give it a whole family of aligned sequences.")
        codes, rule, on_columns = find_columns(records, marks)
        states, alphabet, on_letters = to_states(codes, alphabet)
        notes += on_columns + on_letters
        positions, letters = list(range(1, states.shape[1] + 1)), None
        used = np.ones(len(positions), bool)
        if reference is not None:
            kept, positions, letters, note = number_columns(reference, records, rule, alphabet)
            states, used = states[:, kept], np.isin(np.arange(len(used)), kept)
            notes.append(note)
        if len(positions) < 2:
            raise ValueError("Fewer than two columns are left, so no pair. Give longer sequences.")
    if drop_duplicates:
        first = np.sort(distinct_rows(states)[0])
        notes.append(f"Left out {len(states) - len(first):,} duplicate sequences.")
        states, records = states[first], [records[row] for row in first]
    coding = (tuple(ALPHABETS[alphabet]),) * len(positions)
    table = (states, tuple(map(str, positions)), coding, tuple(notes))
    names = tuple(record.name for record in records)
    reading = f"{len(names):,} {alphabet} sequences, of {len(positions):,} columns."
    return Alignment(*table, alphabet, names, tuple(positions), letters, reading=reading), used


@without_collection()
def read_aligned_to(
    path: str | os.PathLike, alphabet: str, used: np.ndarray, encoding: str | None
) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
    """The names and states of sequences that have all of a family's columns, or its `used` ones.

    The last result is notes.
    """
    with naming(path):
        records, marks, notes = split_records(read_unzipped(path), encoding)
        if not any(record.text for record in records):
            raise ValueError("It holds no sequences. Give it some, aligned to the family.")
        codes, _, on_columns = find_columns(records, marks)
        if codes.shape[1] not in (len(used), used.sum()):
            fewer = "" if used.all() else f", of which the reference has {used.sum():,}"
            raise ValueError(
                f"Its sequences have {codes.shape[1]:,} columns, and the alignment has "
                f"{len(used):,}{fewer}. Align them to the family, as with hmmalign."
            )
        codes = codes[:, used] if codes.shape[1] == len(used) else codes
        states, _, on_letters = to_states(codes, alphabet)
    return tuple(record.name for record in records), states, notes + on_columns + on_letters
