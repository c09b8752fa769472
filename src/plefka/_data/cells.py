"""Interpretation of a single cell of a table."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from .numbers import as_number

# The value of a cell is a number, a truth value, a label in lower case, or None if it is missing.
Value = float | bool | str | None

# Placeholders for contents of a file that are not ordinary values.
NO_ANSWER = "(no answer)"  # a code that the file declares as missing; it differs from a blank
NESTED = "(nested)"  # a list, a matrix, a long text or another object
UNCOMPUTED = "#UNCOMPUTED!"  # a formula whose value was not stored

_MISSING = {"", "na", "n/a", "n.a.", "nan", "?", "null", "#n/a", "<na>", "nat", ".", "\\n"}
_MISSING.add(NO_ANSWER)
# These also mean a missing value, unless the column needs one of them as its second label.
PERHAPS_MISSING = {"none", "-", "--", "–", "—", "missing"}
_PAIRS = (
    "no/yes n/y false/true f/t off/on nay/yea absent/present disagree/agree incorrect/correct "
    "falsch/wahr faux/vrai nein/ja"
)
_TRUTH = {word: bool(side) for pair in _PAIRS.split() for side, word in enumerate(pair.split("/"))}
# The error values that a spreadsheet shows for a failed formula, in any language.
ERROR_VALUE = re.compile(r"#¡?¿?[^\W\d]+(/0)?[!?]|#n/?[abdv]|err:5\d\d", re.IGNORECASE)
# The start of a cell that a spreadsheet would run as a formula, after any protective apostrophes.
FORMULA = re.compile(r"'*\s*[=+@-]")
_DENIAL = re.compile(r"\b(no|not|non|none|never|without|nee|nej|nicht|keine?|pas|sin)\b|n['’]t\b")
_WHOLE = re.compile(r"\+?(-?\d+)([.,]0*)?", re.ASCII)
_PRINTED = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d", re.ASCII)  # as NumPy and R print whole numbers
_PREFIXES = ("un", "non", "dis", "in", "im", "ir", "il", "ab", "mis")


def tidy(text: str) -> str:
    """Strip whitespace and invisible characters from both ends of the text."""
    return text.strip().strip("\ufeff\u200b\u200e\u200f\x1a").strip()


@functools.lru_cache(maxsize=4096, typed=True)
def meaning(cell: Any) -> Value:
    """Return the value of a cell, in a form that does not depend on its type, case or spelling."""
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
    """Return a cell as the text that should appear in a message or a coding."""
    return f"{cell:.15g}" if isinstance(cell, float) else _unguarded(tidy(str(cell)))


def as_name(cell: Any) -> str:
    """Return a cell as a name, so that 7, +7 and 7.0 are the same but 1, 01 and 1E0 differ."""
    text = unicodedata.normalize("NFC", spelled(cell))
    if _PRINTED.fullmatch(text) and (value := float(text)).is_integer() and abs(value) < 2**53:
        return str(int(value))
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _unguarded(text: str) -> str:
    return text[1:] if text[:1] == "'" and FORMULA.match(text) else text


def is_filled(cell: Any) -> bool:
    """Return whether a cell holds anything other than whitespace."""
    return cell is not None and (not isinstance(cell, str) or bool(tidy(cell)))


def is_datum(cell: Any) -> bool:
    """Return whether a cell is a number or a truth value, and so is unlikely to be a name."""
    return isinstance(meaning(cell), float | bool)


def is_box(values: Iterable[Value]) -> bool:
    """Return whether a column could be a tick box: blanks, and at most one mark (not 0 or -1)."""
    return len(marks := {*values} - {None}) <= 1 and not marks & {0, -1}


def affirmative(first: Value, second: Value) -> Value:
    """Return the label that the other label negates, or None if neither negates the other."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return True if {first, second} == {False, True} and type(first) is bool else None
    for low, high in (first, second), (second, first):
        prefixed = {prefix + word for prefix in _PREFIXES for word in high.split()}
        denies = _DENIAL.search(low.replace("_", " ")) or prefixed & {*low.split()}
        if denies and not _DENIAL.search(high.replace("_", " ")):
            return high
    return None
