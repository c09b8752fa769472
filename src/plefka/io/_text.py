"""Decoding of bytes into text, and splitting of text into rows of cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._data.numbers import as_number, with_mark
from .._support.options import option

Row = tuple[int, list]  # a line number, and that line's cells

# A tie goes to the earlier separator, so "1,0;0,0" is read as two numbers with decimal commas.
_SEPARATORS = {
    "\t": "tabs",
    ";": "semicolons",
    "|": "vertical bars",
    ",": "commas",
    " ": "whitespace",
    ":": "colons",
}
_SAMPLE = 200
_DIGITS = re.compile(r"[0-9?+.-]{2,}|[ynYN?]{2,}|[tfTF?]{2,}")
_QUOTED = re.compile(r'(?<![^\s,;|:])"([^"]|"")*"')
# Other code pages cannot be distinguished from Windows-1252 when only a few names are not ASCII, so
# the user must name them.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


class Text(NamedTuple):
    """A file's decoded text, with newlines as line endings and no byte order mark."""

    text: str
    encoding: str
    # True if Windows-1252 was detected. Text in most other code pages is mistaken for it.
    may_be_garbled: bool

    def notes_on(self, names: Iterable[Any]) -> list[str]:
        """Return a note that shows the first non-ASCII name, if the encoding may be wrong."""
        suspects = (x for x in names if isinstance(x, str) and not x.isascii())
        if not self.may_be_garbled or (name := next(suspects, None)) is None:
            return []
        return [
            f"Read the text as Windows-1252, which gives {name!r}. If that looks garbled, set the "
            f"{option('encoding')} option to the right encoding, such as cp1250, cp1251, gbk or "
            "shift_jis."
        ]


def decode(content: bytes, encoding: str | None) -> Text:
    """Decode a file's bytes. If `encoding` is None, detect UTF-8, UTF-16 or Windows-1252."""
    import chardet

    content = content.removesuffix(b"\x1a")  # DOS marks the end of a file with this byte.
    if not content:
        return Text("", "ascii", may_be_garbled=False)
    used = encoding or chardet.detect(
        content, include_encodings=_ENCODINGS, max_bytes=len(content)
    ).get("encoding")
    if used is None:
        raise ValueError(
            "The file is not in a known format, and is not text in UTF-8, UTF-16 or Windows-1252. "
            f"If it is text, set the {option('encoding')} option to its encoding, such as utf-32."
        )
    try:
        text = content.decode(used).lstrip("\ufeff").rstrip("\x1a")
    except (LookupError, UnicodeError) as error:
        raise ValueError(
            f"The file cannot be decoded as {used} ({error}). Set the {option('encoding')} option "
            "to its encoding, such as cp1251, gbk or shift_jis."
        ) from None
    used = "ascii" if content.isascii() and b"\0" not in content else used.lower()
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Text(text, used, may_be_garbled=encoding is None and used == "windows-1252")


def split_rows(text: str, decimal: str | None, *, runs: bool = False) -> tuple[Iterator[Row], str]:
    """Return the cells of each line, and a description of how the lines were split.

    If `runs` is true, a line such as 0110 may be read as one cell per character. The separator is
    detected here because `csv.Sniffer` is misled by titles and decimal commas.
    """
    # NUL characters after a word are padding to a fixed width, and are removed. Anywhere else they
    # show that the file is damaged, and become replacement characters.
    if "\0" in text:
        text = re.sub(r"(?<=[^\W\d])\0++(?!\w)", "", text).replace("\0", "\ufffd")
    if declared := re.match(r'"?sep=(.)"?[^\n\w]*\n', text, re.IGNORECASE):
        text, separator = text[declared.end() - 1 :], declared[1]
    else:
        sample = [line for line in text[: 2**22].split("\n") if line.strip()][:_SAMPLE]
        body = [line for line in sample if not line.startswith("#")] or sample
        bare = [line.strip().strip('"') for line in body]
        digits = [line for line in bare if _DIGITS.fullmatch(line)]
        if runs and len(digits) > len(bare) / 2 and not _is_one_column(digits):
            return _characters(text), "one character per cell"
        body = [_QUOTED.sub("text", line) for line in body]
        separator = max(_SEPARATORS, key=lambda separator: _regularity(body, separator))
        if separator == "," and decimal != "." and _has_decimal_commas(body, decimal == ","):
            separator = " "
    rows = _split(text, separator)
    if decimal is not None:
        rows = ((number, [_ungrouped(x, decimal) for x in cells]) for number, cells in rows)
    return rows, f"separated by {_SEPARATORS.get(separator, repr(separator))}"


def _ungrouped(cell: str, decimal: str) -> Any:
    """Convert a cell with several thousands separators, such as 1,310,000, to a number.

    Other cells stay as text, because a cell such as 1.10 may be a name.
    """
    return with_mark(cell, decimal) if cell.count("," if decimal == "." else ".") > 1 else cell


def _has_decimal_commas(lines: list[str], stated: bool) -> bool:
    """Return whether whitespace separates the cells and commas mark decimals, as in "1 2 0,5"."""

    def fits(line: str) -> bool:
        words = line.split()
        within = (x.strip(",") == x and as_number(x) is not None for x in words if "," in x)
        return len(words) > 1 and all(within)

    fitting = [line for line in lines if "," in line and fits(line)]
    others = [line for line in lines if "," in line and not fits(line)]
    if len(fitting) <= len(others):
        return False
    words, commas = fitting[-1].split(), fitting[-1].count(",")
    if any(line.count(",") == commas and ", " not in line for line in others):
        # Another line, such as a header above "unit 1,50", shows that commas separate the cells.
        return False
    if stated or len(words) > 2 or as_number(words[0]) is not None or "," not in lines[0]:
        return True
    raise ValueError(
        f"In the line {fitting[-1].strip()!r}, the comma could separate two cells or be a decimal "
        f"mark. Pass {option('decimal', '.')} if it separates cells, or {option('decimal', ',')} "
        "if it is a decimal mark."
    )


def _is_one_column(runs: list[str]) -> bool:
    """Return whether each line is one number, such as -1 or 1.0, and not one cell per character."""
    return all(re.fullmatch(r"[+-]\d+|[+-]?\d+\.\d+", run) for run in runs)


def _characters(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        bare = line.strip().strip('"')
        if sum(map(str.isdigit, bare)) > 0.8 * len(bare) or _DIGITS.fullmatch(bare):
            yield number, list(bare)
        else:
            yield number, re.split(r"\s*[,;\t]\s*" if re.search(r"[,;\t]", bare) else r"\s+", bare)


def _regularity(lines: list[str], separator: str) -> float:
    """Score a separator by the fraction of lines that have the most common number of cells.

    The fraction is rounded to one decimal place.
    """
    try:
        widths = [len(cells) for _, cells in _split("\n".join(lines), separator)]
    except ValueError:
        widths = [line.count(separator) + 1 for line in lines]
    width, count = Counter(widths or [1]).most_common(1)[0]
    if width == 1:
        return 0
    # Spaces and colons also occur inside cells, so any other separator that mostly works wins.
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
