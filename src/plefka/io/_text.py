"""Splitting a text file into rows of cells."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator

Row = tuple[int, list]  # a line number, and that line's cells

_SEPARATORS = ("\t", ";", "|", ",", " ", ":")  # a tie goes to the first: "1,0;0,0" has decimals
_SAMPLE = 200
_DIGITS = re.compile(r"[0-9?+.-]{2,}|[ynYN?]{2,}|[tfTF?]{2,}")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def text_rows(content: bytes, encoding: str | None) -> Iterator[Row]:
    """The rows of a delimited file, or of one with a character a cell."""
    return split_rows(decode(content, encoding), runs=True)


def split_rows(text: str, *, runs: bool = False) -> Iterator[Row]:
    """The cells of each line. With `runs`, lines of digits have a cell for each character."""
    if declared := re.match(r'"?sep=(.)"?[^\n\w]*\n', text, re.IGNORECASE):
        return _split(text[declared.end() - 1 :], declared[1])
    sample = [line for line in text[: 2**22].split("\n") if line.strip()][:_SAMPLE]
    body = [line for line in sample if not line.startswith("#")] or sample
    bare = [line.strip().strip('"') for line in body]
    digits = [line for line in bare if _DIGITS.fullmatch(line)]
    if runs and len(digits) > len(bare) / 2 and not _is_one_column(digits):
        return _characters(text)
    return _split(text, max(_SEPARATORS, key=lambda separator: _regularity(body, separator)))


def decode(content: bytes, encoding: str | None) -> str:
    """The text, with plain line ends and no marks."""
    text = _decode(content, encoding).lstrip("\ufeff").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(content: bytes, encoding: str | None) -> str:
    if encoding is not None:
        try:
            return content.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"It is not {encoding} text ({error}). Check --encoding.") from None
    candidates = [name for mark, name in _MARKS if content.startswith(mark)][:1]
    if not candidates and content[:4096].count(0) > len(content[:4096]) / 5:
        odd = content[1:4096:2].count(0) > content[:4096:2].count(0)
        candidates = ["utf-16-le" if odd else "utf-16-be"]
    for name in candidates or ["utf-8", "cp1252", "latin-1"]:
        try:
            text = content.decode(name)
        except UnicodeError:
            continue
        # A stray control character can sit in a cell, but binary files are full of them.
        if len(re.findall(r"[\x00-\x08\x0e-\x19]", text[:4096])) <= len(text[:4096]) / 100:
            return text.replace("\0", "\ufffd")
    raise ValueError("It is not text, nor in a known format. Save it as CSV or other plain text.")


def _is_one_column(runs: list[str]) -> bool:
    """Whether lines such as -1, +1 and 1.0 are whole numbers rather than runs of cells."""
    return all(re.fullmatch(r"[+-]\d+|[+-]?\d+\.\d+", run) for run in runs)


def _characters(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        bare = line.strip().strip('"')
        if sum(map(str.isdigit, bare)) > 0.8 * len(bare) or _DIGITS.fullmatch(bare):
            yield number, list(bare)
        else:
            yield number, re.split(r"\s*[,;\t]\s*" if re.search(r"[,;\t]", bare) else r"\s+", bare)


def _regularity(lines: list[str], separator: str) -> float:
    """The share of lines that split into the commonest number of cells, to one decimal."""
    try:
        widths = [len(cells) for _, cells in _split("\n".join(lines), separator)]
    except ValueError:
        widths = [line.count(separator) + 1 for line in lines]
    width, count = Counter(widths or [1]).most_common(1)[0]
    if width == 1:
        return 0
    # Blanks and colons also occur inside cells, and so lose to any separator that mostly works.
    return round(count / len(widths), 1) * (0.45 if separator in " :" else 1)


def _split(text: str, separator: str) -> Iterator[Row]:
    lines: Iterator[str] = io.StringIO(text, newline="\n")
    if separator == " ":
        lines = (line.replace("\t", " ").replace("\xa0", " ").strip() for line in lines)
    # A stray quotation mark in a comment must not swallow the rows below it.
    lines = (x.replace('"', "") if x[:1] == "#" and x.count('"') % 2 else x for x in lines)
    end = "\0"
    reader = csv.reader(itertools.chain(lines, [end]), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if cells == [end]:
                return
            if cells and cells[-1].endswith(end):
                break
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        pass
    raise ValueError(f"A quotation mark on line {number} is never closed. Close or remove it.")
