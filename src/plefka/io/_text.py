"""From bytes to text, and from text to rows of cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._data.numbers import as_number, with_mark

Row = tuple[int, list]  # a line number, and that line's cells

# A tie goes to the first: "1,0;0,0" has decimals.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "blanks"}
_SEPARATORS[":"] = "colons"
_SAMPLE = 200
_DIGITS = re.compile(r"[0-9?+.-]{2,}|[ynYN?]{2,}|[tfTF?]{2,}")
_QUOTED = re.compile(r'(?<![^\s,;|:])"([^"]|"")*"')
# Other code pages cannot be told from Windows-1252 by a few names, so they need --encoding.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


class Text(NamedTuple):
    """A file's text, with plain line ends and no byte order mark."""

    text: str
    encoding: str
    may_be_garbled: bool  # it was taken for Windows-1252, as most other code pages would be

    def notes_on(self, names: Iterable[Any]) -> list[str]:
        """Return a note that shows the first name that a wrong code page would have garbled."""
        suspects = (x for x in names if isinstance(x, str) and not x.isascii())
        if not self.may_be_garbled or (name := next(suspects, None)) is None:
            return []
        return [
            f"Read the text as Windows-1252, which gives {name!r}. If that is garbled, name the "
            "encoding with --encoding, such as cp1250, cp1251, gbk or shift_jis."
        ]


def decode(content: bytes, encoding: str | None) -> Text:
    """Turn bytes into text. Without an `encoding`, it is UTF-8, UTF-16 or Windows-1252."""
    import chardet

    content = content.removesuffix(b"\x1a")  # DOS ends a file with that byte
    if not content:
        return Text("", "ascii", may_be_garbled=False)
    used = encoding or chardet.detect(
        content, include_encodings=_ENCODINGS, max_bytes=len(content)
    ).get("encoding")
    if used is None:
        raise ValueError(
            "It is neither in a known format, nor text in UTF-8, UTF-16 or Windows-1252. If it "
            "is text, name its encoding with --encoding, such as utf-32."
        )
    try:
        text = content.decode(used).lstrip("\ufeff").rstrip("\x1a")
    except (LookupError, UnicodeError) as error:
        raise ValueError(
            f"It is not {used} text ({error}). Name its encoding with --encoding, such as cp1251, "
            "gbk or shift_jis."
        ) from None
    used = "ascii" if content.isascii() and b"\0" not in content else used.lower()
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Text(text, used, may_be_garbled=encoding is None and used == "windows-1252")


def split_rows(text: str, decimal: str | None, *, runs: bool = False) -> tuple[Iterator[Row], str]:
    """The cells of each line, and how they were split. With `runs`, a digit can be a cell.

    The separator is chosen here because `csv.Sniffer` is misled by titles and decimal commas.
    """
    if "\0" in text:  # after a word it pads a name to a fixed width, and elsewhere it is damage
        text = re.sub(r"(?<=[^\W\d])\0++(?!\w)", "", text).replace("\0", "\ufffd")
    if declared := re.match(r'"?sep=(.)"?[^\n\w]*\n', text, re.IGNORECASE):
        text, separator = text[declared.end() - 1 :], declared[1]
    else:
        sample = [line for line in text[: 2**22].split("\n") if line.strip()][:_SAMPLE]
        body = [line for line in sample if not line.startswith("#")] or sample
        bare = [line.strip().strip('"') for line in body]
        digits = [line for line in bare if _DIGITS.fullmatch(line)]
        if runs and len(digits) > len(bare) / 2 and not _is_one_column(digits):
            return _characters(text), "a character a cell"
        body = [_QUOTED.sub("text", line) for line in body]
        separator = max(_SEPARATORS, key=lambda separator: _regularity(body, separator))
        if separator == "," and decimal != "." and _has_decimal_commas(body, decimal == ","):
            separator = " "
    rows = _split(text, separator)
    if decimal is not None:
        rows = ((number, [_ungrouped(x, decimal) for x in cells]) for number, cells in rows)
    return rows, f"split at {_SEPARATORS.get(separator, repr(separator))}"


def _ungrouped(cell: str, decimal: str) -> Any:
    """Turn a cell such as 1,310,000 into a number. Others stay text, since 1.10 may be a name."""
    return with_mark(cell, decimal) if cell.count("," if decimal == "." else ".") > 1 else cell


def _has_decimal_commas(lines: list[str], stated: bool) -> bool:
    """Whether blanks separate the cells, and the commas are within numbers, as in "1 2 0,5"."""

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
        return False  # such as the header of "unit 1,50"
    if stated or len(words) > 2 or as_number(words[0]) is not None or "," not in lines[0]:
        return True
    raise ValueError(
        f"In {fitting[-1].strip()!r}, the comma could end a cell or mark decimals. Name the "
        "decimal mark with --decimal . or --decimal ,"
    )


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
