"""The reader of multiple sequence alignments."""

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
    """Read a multiple sequence alignment of proteins or RNA.

    The file may be FASTA, A2M, A3M, Stockholm, or plain text with one sequence per line. Inserted
    residues, which are usually written in lower case, are left out, and ambiguous letters are read
    as gaps. The result's `notes` say how many of each there were.

    Args:
        path: The file to read, which may be compressed. Its format is detected from the content.
        reference: The name of a sequence in the alignment, or the path of a FASTA file with one
            sequence. Only the columns in which this sequence has a residue are kept, and each is
            numbered by the position of that residue in the sequence.
        alphabet: "protein" or "rna". By default it is detected from the letters.
        drop_duplicates: If true, keep only the first of any sequences that agree in every column.
        encoding: The encoding of the file. By default UTF-8, UTF-16 and Windows-1252 are detected.

    Returns:
        An `Alignment`, which `plefka.fit` and `plefka.contact_scores` accept.

    Raises:
        ValueError: If the file cannot be read as one alignment.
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
    """Return the result of `read_alignment`, and a mask of the file's columns that were kept."""
    if alphabet is not None and alphabet not in ALPHABETS:
        raise ValueError(f"There is no alphabet {alphabet!r}. Choose protein or rna.")
    with naming(path):
        records, marks, notes = split_records(read_unzipped(path), encoding, reference)
        if len(records) < 2 or not any(record.text for record in records):
            found = (
                "only one sequence" if any(record.text for record in records) else "no sequences"
            )
            raise ValueError(f"The file holds {found}. It must hold a family of aligned sequences.")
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
            raise ValueError(
                "The alignment is left with fewer than two columns, so it has no pairs to analyse. "
                "Use longer sequences."
            )
    if drop_duplicates:
        first = np.sort(distinct_rows(states)[0])
        notes.append(f"Left out {len(states) - len(first):,} duplicate sequences.")
        states, records = states[first], [records[row] for row in first]
    coding = (tuple(ALPHABETS[alphabet]),) * len(positions)
    table = (states, tuple(map(str, positions)), coding, tuple(notes))
    names = tuple(record.name for record in records)
    molecule = "RNA" if alphabet == "rna" else alphabet
    reading = f"{len(names):,} {molecule} sequences with {len(positions):,} columns."
    return Alignment(*table, alphabet, names, tuple(positions), letters, reading=reading), used


@without_collection()
def read_aligned_to(
    path: str | os.PathLike, alphabet: str, used: np.ndarray, encoding: str | None
) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
    """Read sequences that are aligned to a family, and return their names, states and notes.

    `used` is the mask from `read_family`. The sequences may have all of the family's columns, or
    only the columns in that mask.
    """
    with naming(path):
        records, marks, notes = split_records(read_unzipped(path), encoding)
        if not any(record.text for record in records):
            raise ValueError(
                "The file holds no sequences. It must hold sequences that are aligned to the "
                "family."
            )
        codes, _, on_columns = find_columns(records, marks)
        if codes.shape[1] not in (len(used), used.sum()):
            fewer = "" if used.all() else f", of which the reference has {used.sum():,}"
            raise ValueError(
                f"The sequences in this file have {codes.shape[1]:,} columns, but the alignment "
                f"has {len(used):,}{fewer}. Align them to the family, for example with hmmalign."
            )
        codes = codes[:, used] if codes.shape[1] == len(used) else codes
        states, _, on_letters = to_states(codes, alphabet)
    return tuple(record.name for record in records), states, notes + on_columns + on_letters
