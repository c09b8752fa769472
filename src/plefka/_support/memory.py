"""Memory limits, and checks that reject a job that is too large before it starts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from .device import default_device

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """Return how many bytes of host memory a job may use.

    The environment variable PLEFKA_MEMORY_GB sets the limit. By default it is the smallest of the
    physical memory, the cgroup limits and the remaining address space.
    """
    if setting := os.environ.get("PLEFKA_MEMORY_GB"):
        try:
            return 1e9 * float(setting)
        except ValueError:
            raise ValueError(
                f"PLEFKA_MEMORY_GB is {setting!r}. Set it to a number of gigabytes."
            ) from None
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
    """Return the address space that is still free under `ulimit -v`, in bytes.

    The space in use must be subtracted, because JAX's threads alone reserve gigabytes.
    """
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    if allowed == resource.RLIM_INFINITY:
        return float("inf")
    return allowed - resource.getpagesize() * int(Path("/proc/self/statm").read_text().split()[0])


def _group_limits() -> Iterator[Path]:
    """Yield the files with the memory limits of this process's cgroup and its ancestors.

    They are read here because psutil does not report them.
    """
    lines = ["0::/", "0:memory:/"]
    with contextlib.suppress(OSError):
        lines += _MEMBERSHIP.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        innermost = Path(group.lstrip("/"))
        for folder in innermost, *innermost.parents:
            if not controllers:
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"


def device_memory() -> float:
    """Return how many bytes of arrays a job may keep on one device.

    On an accelerator this is the device's memory, unless PLEFKA_MEMORY_GB is set. Otherwise it is
    `memory_limit()`.
    """
    limit = (default_device().memory_stats() or {}).get("bytes_limit")
    return limit if limit and not os.environ.get("PLEFKA_MEMORY_GB") else memory_limit()


def check_memory(needed: float, job: str, remedy: str) -> None:
    """Raise `ValueError` if `needed` bytes exceed the memory limit of the host.

    The message starts with "`job` needs about ...", and ends with the sentence `remedy`.
    """
    _check(needed, memory_limit, job, remedy)


def check_device_memory(needed: float, job: str, remedy: str) -> None:
    """Raise `ValueError` if `needed` bytes of JAX arrays exceed the memory limit of the device.

    The message starts with "`job` needs about ...", and ends with the sentence `remedy`.
    """
    _check(needed, device_memory, job, remedy)


def _check(needed: float, find_limit: Callable[[], float], job: str, remedy: str) -> None:
    if needed > 1e6 and needed > (limit := find_limit()):
        raise ValueError(
            f"{job} needs about {needed / 1e9:.3g} GB of memory, but the limit is "
            f"{limit / 1e9:.3g} GB (set PLEFKA_MEMORY_GB to change it). {remedy}"
        )
