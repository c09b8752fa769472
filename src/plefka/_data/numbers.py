"""Numbers as people write them: with a point or a comma, and perhaps in groups of three."""

import re
from collections.abc import Iterable
from typing import Any

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf", re.ASCII)
# By their decimal mark.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?", re.ASCII),
}
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)


def as_number(text: str) -> float | None:
    """Its value, where a lone mark is a decimal one; or None."""
    text = text.replace("−", "-").replace("–", "-")
    if _PLAIN.fullmatch(text):
        return float(text.replace(",", "."))
    # Groups with no fraction could be a row of cells, or a version.
    mark = next((x for x, form in _GROUPED.items() if x in text and form.fullmatch(text)), None)
    return None if mark is None else float(with_mark(text, mark))


def with_mark(cell: Any, decimal: str) -> Any:
    """The cell as a float, if it has marks that make a number with `decimal` as the decimal one."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip().replace("−", "-")
    if _GROUPED[decimal].fullmatch(text):
        text = text.replace("," if decimal == "." else ".", "")
    elif decimal not in text or not _PLAIN.fullmatch(text.lower()):
        return cell
    return float(text.replace(",", "."))


def check_decimal(decimal: str | None) -> None:
    """Refuse any other mark."""
    if decimal not in (None, *_GROUPED):
        raise ValueError(f"--decimal is {decimal!r}. Give a point or a comma.")


def check_marks(cells: Iterable[Any], column: str) -> None:
    """Refuse a column in which a number such as 1,310 could be a thousand times larger."""
    texts = [x.strip().replace("−", "-") for x in cells if isinstance(x, str)]
    marked = {mark: [x for x in texts if mark in x and as_number(x) is not None] for mark in ",."}
    for mark, own in marked.items():
        doubtful = [x for x in own if _EITHER.fullmatch(x)]
        if doubtful and (all(marked.values()) or (mark == "," and len(doubtful) == len(own))):
            raise ValueError(
                f"Column {column!r} holds {doubtful[0]!r}, whose {mark!r} could mark thousands or "
                "decimals. Name the decimal mark with --decimal . or --decimal ,"
            )
