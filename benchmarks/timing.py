"""Side-by-side timing that the benchmarks share."""

import platform
import statistics
import time
from dataclasses import dataclass

import jax


@dataclass
class Timing:
    cold: float  # seconds for the first call, compilation included
    warm: float  # median seconds of the later calls
    result: object


def race(runners, repeats=15):
    """Time each function, taking turns so that a busy machine slows them all alike."""

    def clock(run):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        return time.perf_counter() - start, result

    first = {name: clock(run) for name, run in runners.items()}
    rounds = [{name: clock(run)[0] for name, run in runners.items()} for _ in range(repeats)]
    timings = {
        name: Timing(cold, statistics.median(row[name] for row in rounds), result)
        for name, (cold, result) in first.items()
    }
    for name, timing in timings.items():
        print(f"  {name:<36} cold {timing.cold:7.2f} s   warm {1e3 * timing.warm:9.1f} ms")
    return timings


def heading(title):
    device = jax.devices()[0].device_kind
    print(f"\n{title} [{device}, Python {platform.python_version()}, jax {jax.__version__}]")
