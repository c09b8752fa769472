"""Parsers that split FASTA, A2M, A3M, Stockholm and PSICOV text into records.

Biopython's readers are not used, because they give no line numbers and do not say which record has
the wrong length.
"""

import re
from typing import Any

from .._data.alignment import Record
from .._data.table import listed
from .._support.memory import check_memory
from ._text import decode

# HH-suite writes secondary structure and a consensus as if they were sequences.
_ANNOTATION = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)|.*_consensus|Consensus")
_MOST_ANNOTATIONS = 8
_LINE_COST, _BYTE_COST = 350, 12  # peak bytes of memory, including building the array of states
_UNREAD = {
    "Clustal": re.compile(r"(CLUSTAL|MUSCLE) "),
    "PHYLIP": re.compile(r"\d+\s+\d+$"),
    "NEXUS": re.compile(r"#NEXUS", re.IGNORECASE),
}
_STRAY = re.compile(r"[^A-Za-z.~_*?-]")


def split_records(
    content: bytes, encoding: str | None, wanted: Any = None
) -> tuple[list[Record], str, list[str]]:
    """Return the file's records, its marks of the consensus columns, and notes.

    The marks are the `#=GC RF` line of a Stockholm file, or empty. A record named `wanted` is never
    left out as an annotation.
    """
    count = max(content.count(b"\n"), content.count(b"\r"))
    job = f"Reading an alignment of {count:,} lines"
    check_memory(_LINE_COST * count + _BYTE_COST * len(content), job, "Use fewer sequences.")
    # MMseqs2 and ColabFold end the alignment of each query with a NUL byte, which is not part of
    # the text. In UTF-16, however, NUL bytes belong to characters, and one appears within the first
    # four bytes.
    text = decode(content if b"\0" in content[:4] else content.replace(b"\0", b"\f"), encoding)
    parts = [part for part in re.split("[\0\f]", text.text) if part.strip()]
    if sum(part.count(">") > 1 for part in parts) > 1 or len({*map(_width, parts)}) > 1:
        queries = listed([repr(part.split(">", 1)[-1].split()[0]) for part in parts])
        raise ValueError(
            f"The file holds {len(parts)} alignments, separated by NUL bytes, for the queries "
            f"{queries}. Put each in a separate file, for example with mmseqs unpackdb."
        )
    stripped = (line.strip(" \t\xa0\ufeff") for line in "".join(parts).split("\n"))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if not lines:
        raise ValueError(
            "The file is empty. It must hold aligned sequences, in a format such as FASTA or "
            "Stockholm."
        )
    notes: list[str]
    if any(line.upper().startswith("# STOCKHOLM") for _, line in lines[:10]):
        (records, marks), notes = _stockholm(lines), []
    elif any(line[0] == ">" for _, line in lines):
        (records, notes), marks = _fasta(lines, wanted), ""
    else:
        (records, notes), marks = _one_sequence_a_line(lines), ""
    for record in records:
        if stray := _STRAY.search(record.text):
            raise ValueError(
                f"Record {record.name!r}, which starts on line {record.line}, holds {stray[0]!r}. "
                "That is neither a letter nor a gap, so correct or remove it."
            )
    return records, marks, notes + text.notes_on(record.name for record in records)


def _width(part: str) -> int:
    """Return the number of alignment columns in the first record."""
    return len(re.findall(r"[A-Z-]", part.partition(">")[2].partition("\n")[2].partition(">")[0]))


def _fasta(lines: list[tuple[int, str]], wanted: Any) -> tuple[list[Record], list[str]]:
    entries: list[tuple[str, int, list[str]]] = []
    above = 0
    for number, line in lines:
        if line[0] == ">":
            entries.append(("".join(line[1:].split()[:1]), number, []))
        elif line[0] in "#;":
            continue
        elif entries:
            entries[-1][2].extend(line.split())
        else:
            above += 1
    names = [name for name, _, _ in entries if name != wanted and _ANNOTATION.fullmatch(name)]
    # Keep these records if there are no others, as in a reference file, or if there are many of
    # them, as in a set of consensus sequences.
    dropped = set(names) if len(names) <= min(_MOST_ANNOTATIONS, len(entries) - 1) else set()
    records = [Record(x, at, "".join(parts)) for x, at, parts in entries if x not in dropped]
    notes = [f"Skipped {above:,} lines above the first record."] if above else []
    if len(records) < len(entries):
        notes.append(f"Left out {len(names)} annotation records: {listed(names, 8)}.")
    return records, notes


def _one_sequence_a_line(lines: list[tuple[int, str]]) -> tuple[list[Record], list[str]]:
    """Parse the format of PSICOV and CCMpred, which has no names, and number its records from 1."""
    if other := next((name for name, start in _UNREAD.items() if start.match(lines[0][1])), None):
        raise ValueError(
            f"The file is in {other} format, which plefka cannot read. Save it as FASTA."
        )
    lines = [(number, line) for number, line in lines if line[0] not in "#;"]
    if 2 * sum(not _STRAY.search(line) for _, line in lines) <= len(lines):
        raise ValueError(
            "The file holds no sequences: no line starts with '>', there is no Stockholm header, "
            "and the lines are not plain sequences. Save the alignment as FASTA, A2M, A3M or "
            "Stockholm."
        )
    records = [Record(str(k), number, line) for k, (number, line) in enumerate(lines, 1)]
    return records, ["Read each line as one sequence, and numbered the sequences from 1."]


def _stockholm(lines: list[tuple[int, str]]) -> tuple[list[Record], str]:
    entries: dict[str, tuple[int, list[str]]] = {}
    marks, ended = "", False
    for number, line in lines:
        words = line.split()
        if line == "//":
            ended = True
        elif words[:2] == ["#=GC", "RF"]:
            marks += "".join(words[2:])
        elif line[0] == "#":
            continue
        elif ended:
            raise ValueError(
                f"A second alignment starts on line {number}. Put each alignment in a separate "
                "file."
            )
        else:
            entries.setdefault(words[0], (number, []))[1].extend(words[1:])
    if not ended:
        raise ValueError(
            "The Stockholm file does not end with the line '//', so it may have been cut off. Copy "
            "it again."
        )
    if not marks.isascii():
        raise ValueError(
            "The #=GC RF line has characters that are not ASCII. Correct or remove that line."
        )
    return [Record(name, at, "".join(parts)) for name, (at, parts) in entries.items()], marks
