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
_SPACED = re.compile(r"[+-]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?", re.ASCII)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)


def as_number(text: str) -> float | None:
    """Its value, where a lone mark is a decimal one; or None."""
    text = text.replace("−", "-").replace("–", "-")
    if _PLAIN.fullmatch(text) or _SPACED.fullmatch(text):
        return float(text.replace(",", ".").replace(" ", ""))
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


def check_marks(cells: Iterable[Any], column: str, others: Iterable[Any] = ()) -> None:
    """Refuse a column in which a number such as 1,310 or 1.310 could be a thousand times larger.

    A mark is a decimal one if the column, or else the `others` of its table, has it in a number
    such as 0.512 or 1.31, and has no number with the other mark.
    """
    own = _marked(cells)
    doubtful = [x for numbers in own.values() for x in numbers if _EITHER.fullmatch(x)]
    if not doubtful:
        return
    mark = "," if "," in doubtful[0] else "."

    def settles(marked: dict[str, list[str]]) -> bool:
        return not all(marked.values()) and not all(map(_EITHER.fullmatch, marked[mark]))

    if not settles(own) and (all(own.values()) or not settles(_marked(others))):
        raise ValueError(
            f"Column {column!r} holds {doubtful[0]!r}, whose {mark!r} could mark thousands or "
            "decimals. Name the decimal mark with --decimal . or --decimal ,"
        )


def _marked(cells: Iterable[Any]) -> dict[str, list[str]]:
    """The cells that are numbers written with a comma, and those written with a point."""
    texts = [x.strip().replace("−", "-") for x in cells if isinstance(x, str)]
    return {mark: [x for x in texts if mark in x and as_number(x) is not None] for mark in ",."}
