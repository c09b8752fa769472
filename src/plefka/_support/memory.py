"""Refusing a job that cannot fit in memory before it starts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from .device import default_device

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """The bytes that a job may use: PLEFKA_MEMORY_GB, or else the least that the system allows."""
    if setting := os.environ.get("PLEFKA_MEMORY_GB"):
        try:
            return 1e9 * float(setting)
        except ValueError:
            raise ValueError(f"PLEFKA_MEMORY_GB is {setting!r}. Set it to a number.") from None
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _group_limits():
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(path.read_text()))
    with contextlib.suppress(ImportError, OSError):
        limits.append(_address_space_left())
    return min(limits)


def _address_space_left() -> float:
    """Return what `ulimit -v` leaves. JAX's threads alone reserve gigabytes of it."""
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    if allowed == resource.RLIM_INFINITY:
        return float("inf")
    return allowed - resource.getpagesize() * int(Path("/proc/self/statm").read_text().split()[0])


def _group_limits() -> Iterator[Path]:
    """The files that limit this process's cgroup and those above it, which psutil does not read."""
    lines = ["0::/", "0:memory:/"]
    with contextlib.suppress(OSError):
        lines += _MEMBERSHIP.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            if not controllers:
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"


def device_memory() -> float:
    """The same for arrays on one device: an accelerator's own, unless PLEFKA_MEMORY_GB is set."""
    own = (default_device().memory_stats() or {}).get("bytes_limit")
    return own if own and not os.environ.get("PLEFKA_MEMORY_GB") else memory_limit()


def check_memory(needed: float, job: str, remedy: str) -> None:
    """Raise `ValueError`, with the estimate, if `needed` bytes exceed the host's limit."""
    _check(needed, memory_limit, job, remedy)


def check_device_memory(needed: float, job: str, remedy: str) -> None:
    """The same for a job whose arrays are JAX's."""
    _check(needed, device_memory, job, remedy)


def _check(needed: float, find_limit: Callable[[], float], job: str, remedy: str) -> None:
    if needed > 1e6 and needed > (limit := find_limit()):
        raise ValueError(
            f"{job} needs about {needed / 1e9:.3g} GB of memory, and the limit is "
            f"{limit / 1e9:.3g} GB (PLEFKA_MEMORY_GB overrides it). {remedy}"
        )
