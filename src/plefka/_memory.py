"""Refusing a job that cannot fit in memory before it starts."""

import contextlib
import os
from pathlib import Path

_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> float:
    """The bytes that a job may use: PLEFKA_MEMORY_GB, or else the machine's or container's."""
    if setting := os.environ.get("PLEFKA_MEMORY_GB"):
        try:
            return 1e9 * float(setting)
        except ValueError:
            raise ValueError(f"PLEFKA_MEMORY_GB is {setting!r}. Set it to a number.") from None
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _GROUP_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_memory(needed: float, job: str, remedy: str) -> None:
    """Raise `ValueError`, with the estimate, if `needed` bytes exceed the limit."""
    if needed > 1e6 and needed > (limit := memory_limit()):
        raise ValueError(
            f"{job} needs about {needed / 1e9:.3g} GB of memory, and the limit is "
            f"{limit / 1e9:.3g} GB (PLEFKA_MEMORY_GB overrides it). {remedy}"
        )
