"""What a single cell says."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from .numbers import as_number

# A cell means a number, a truth value, a label in lower case, or nothing.
Value = float | bool | str | None

# Cells that stand for what a file holds, where that is no value.
NO_ANSWER = "(no answer)"  # a code that is declared as missing, and so is no blank
NESTED = "(nested)"  # a list, a matrix, a long text or another object
UNCOMPUTED = "#UNCOMPUTED!"  # a formula whose value was not stored

_MISSING = {"", "na", "n/a", "n.a.", "nan", "?", "null", "#n/a", "<na>", "nat", ".", "\\n"}
_MISSING.add(NO_ANSWER)
# These mean "missing" too, unless the column needs them as one of its two labels.
PERHAPS_MISSING = {"none", "-", "--", "–", "—", "missing"}
_PAIRS = (
    "no/yes n/y false/true f/t off/on nay/yea absent/present disagree/agree incorrect/correct "
    "falsch/wahr faux/vrai nein/ja"
)
_TRUTH = {word: bool(side) for pair in _PAIRS.split() for side, word in enumerate(pair.split("/"))}
# What a spreadsheet shows for a formula that failed, in any language.
ERROR_VALUE = re.compile(r"#¡?¿?[^\W\d]+(/0)?[!?]|#n/?[abdv]|err:5\d\d", re.IGNORECASE)
# The apostrophe that keeps a spreadsheet from running a cell, and what needs one.
FORMULA = re.compile(r"'*\s*[=+@-]")
_DENIAL = re.compile(r"\b(no|not|non|none|never|without|nee|nej|nicht|keine?|pas|sin)\b|n['’]t\b")
_WHOLE = re.compile(r"\+?(-?\d+)([.,]0*)?", re.ASCII)
_PRINTED = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d", re.ASCII)  # as NumPy and R print whole numbers
_PREFIXES = ("un", "non", "dis", "in", "im", "ir", "il", "ab", "mis")


def tidy(text: str) -> str:
    """Text without the blanks and invisible marks around it."""
    return text.strip().strip("\ufeff\u200b\u200e\u200f\x1a").strip()


@functools.lru_cache(maxsize=4096, typed=True)
def meaning(cell: Any) -> Value:
    """The value of a cell, whatever its type, letter case or spelling."""
    if cell is None or isinstance(cell, bool):
        return cell
    if isinstance(cell, int | float):
        return None if math.isnan(cell) else float(cell)
    text = " ".join(unicodedata.normalize("NFKC", tidy(str(cell))).casefold().split())
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    if text in _MISSING or ERROR_VALUE.fullmatch(text):
        return None
    number = as_number(text.removeprefix("'"))
    return _TRUTH.get(text, _unguarded(text)) if number is None else number


def spelled(cell: Any) -> str:
    """A cell as it should appear in a message or a coding."""
    return f"{cell:.15g}" if isinstance(cell, float) else _unguarded(tidy(str(cell)))


def as_name(cell: Any) -> str:
    """A cell as a name: 7, +7 and 7.0 are one name, but 1, 01 and 1E0 are three."""
    text = unicodedata.normalize("NFC", spelled(cell))
    if _PRINTED.fullmatch(text) and (value := float(text)).is_integer() and abs(value) < 2**53:
        return str(int(value))
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _unguarded(text: str) -> str:
    return text[1:] if text[:1] == "'" and FORMULA.match(text) else text


def is_filled(cell: Any) -> bool:
    """Whether a cell holds anything but blanks."""
    return cell is not None and (not isinstance(cell, str) or bool(tidy(cell)))


def is_datum(cell: Any) -> bool:
    """Whether a cell is a number or a truth value, and so is unlikely to be a name."""
    return isinstance(meaning(cell), float | bool)


def is_box(values: Iterable[Value]) -> bool:
    """Whether a column has one mark at most, and blanks, as a tick box does."""
    return len(marks := {*values} - {None}) <= 1 and not marks & {0, -1}


def affirmative(first: Value, second: Value) -> Value:
    """Of two labels, the one that the other negates; None if neither does."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return True if {first, second} == {False, True} and type(first) is bool else None
    for low, high in (first, second), (second, first):
        prefixed = {prefix + word for prefix in _PREFIXES for word in high.split()}
        denies = _DENIAL.search(low.replace("_", " ")) or prefixed & {*low.split()}
        if denies and not _DENIAL.search(high.replace("_", " ")):
            return high
    return None
