"""What a single cell says."""

import functools
import math
import re
import unicodedata
from typing import Any

# A cell means a number, a truth value, a label in lower case, or nothing.
Value = float | bool | str | None

_MISSING = {"", "na", "n/a", "n.a.", "nan", "?", "null", "#n/a", "<na>", "nat", ".", "\\n"}
# These mean "missing" too, unless the column needs them as one of its two labels.
PERHAPS_MISSING = {"none", "-", "--", "–", "—", "missing"}
_PAIRS = (
    "no/yes n/y false/true f/t off/on nay/yea absent/present disagree/agree incorrect/correct "
    "falsch/wahr faux/vrai nein/ja"
)
_TRUTH = {word: bool(side) for pair in _PAIRS.split() for side, word in enumerate(pair.split("/"))}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf", re.ASCII)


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
    if text in _MISSING:
        return None
    number = text.replace("−", "-").replace("–", "-").removeprefix("'")
    if _NUMBER.fullmatch(number):
        return float(number.replace(",", "."))
    return _TRUTH.get(text, text)


def spelled(cell: Any) -> str:
    """A cell as it should appear in a message or a coding."""
    return f"{cell:.15g}" if isinstance(cell, float) else tidy(str(cell))
