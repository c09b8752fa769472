"""Parsing of numbers with a decimal point or a decimal comma, and with thousands separators."""

import re
from collections.abc import Iterable
from typing import Any

from .._support.options import option

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf", re.ASCII)
# The pattern of a number with thousands separators, for each decimal mark.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?", re.ASCII),
}
_SPACED = re.compile(r"[+-]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?", re.ASCII)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)


def as_number(text: str) -> float | None:
    """Return the number that `text` holds, or None. A lone point or comma is a decimal mark."""
    text = text.replace("−", "-").replace("–", "-")
    if _PLAIN.fullmatch(text) or _SPACED.fullmatch(text):
        return float(text.replace(",", ".").replace(" ", ""))
    # Accept separators only before a decimal mark, since 1,310,000 could be several cells and
    # 1.310.000 a version number.
    mark = next((x for x, form in _GROUPED.items() if x in text and form.fullmatch(text)), None)
    return None if mark is None else float(with_mark(text, mark))


def with_mark(cell: Any, decimal: str) -> Any:
    """Parse a cell as a float, with `decimal` as the decimal mark.

    The cell is returned unchanged if it has no point or comma, or is not such a number.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip().replace("−", "-")
    if _GROUPED[decimal].fullmatch(text):
        text = text.replace("," if decimal == "." else ".", "")
    elif decimal not in text or not _PLAIN.fullmatch(text.lower()):
        return cell
    return float(text.replace(",", "."))


def check_decimal(decimal: str | None) -> None:
    """Raise an error unless `decimal` is a point, a comma or None."""
    if decimal not in (None, *_GROUPED):
        raise ValueError(f"{option('decimal')} must be a point or a comma, but it is {decimal!r}.")


def check_marks(cells: Iterable[Any], column: str, others: Iterable[Any] = ()) -> None:
    """Raise an error if a column has an ambiguous number such as 1,310 or 1.310.

    The mark counts as a decimal mark if the column also has it in an unambiguous number, such as
    0.512 or 1.31, and has no number with the other mark. If the column does not settle the
    question, the same test is applied to `others`, the remaining cells of the table.
    """
    in_column = _marked(cells)
    ambiguous = [x for numbers in in_column.values() for x in numbers if _EITHER.fullmatch(x)]
    if not ambiguous:
        return
    mark = "," if "," in ambiguous[0] else "."

    def settles(marked: dict[str, list[str]]) -> bool:
        return not all(marked.values()) and not all(map(_EITHER.fullmatch, marked[mark]))

    if not settles(in_column) and (all(in_column.values()) or not settles(_marked(others))):
        raise ValueError(
            f"Column {column!r} holds {ambiguous[0]!r}, in which {mark!r} could mark thousands or "
            f"decimals. Pass {option('decimal', '.')} if the decimal mark is a point, or "
            f"{option('decimal', ',')} if it is a comma."
        )


def _marked(cells: Iterable[Any]) -> dict[str, list[str]]:
    """Return, for the comma and for the point, the cells that are numbers written with it."""
    texts = [x.strip().replace("−", "-") for x in cells if isinstance(x, str)]
    return {mark: [x for x in texts if mark in x and as_number(x) is not None] for mark in ",."}
