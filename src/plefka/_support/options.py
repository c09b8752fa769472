"""The names of options in messages: Python arguments, or flags while a command runs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

# This is not a context variable, because it must also apply in threads that a command starts.
_flags: dict[str, str] = {}


def option(name: str, *value: Any) -> str:
    """Return an option, with its value if one is given, as the user would type it.

    In Python, `option("bin_width", 0.02)` is `bin_width=0.02`. In a command that has such a flag it
    is `--bin-width 0.02`. There, `True` and `False` become `--flag` and `--no-flag`, and a list
    repeats the flag for each item.
    """
    if name not in _flags:
        return f"{name}={value[0]!r}" if value else name
    flag = _flags[name]
    if not value or value[0] is True:
        return flag
    if value[0] is False:
        return flag.replace("--", "--no-", 1)
    items = value[0] if isinstance(value[0], list) else value
    return " ".join(f"{flag} {item}" for item in items)


def in_command() -> bool:
    """Return whether a command is running, in which case a message must not suggest Python code."""
    return bool(_flags)


@contextlib.contextmanager
def naming_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `option` return flags, given as a mapping from Python argument names to flags."""
    _flags.update(flags)
    try:
        yield
    finally:
        _flags.clear()
