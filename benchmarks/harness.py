"""Timing contenders side by side, each in its own process and environment."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from peers import interpreter

_PATIENCE = 20  # seconds of warm calls after which a contender sits out
# Contenders take turns on one GPU, and none may use a cache of compiled code.
_SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PLEFKA_CACHE_DIR": ""}
_SETTINGS["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
# A child starts with its parent's peak memory, so a small process stands between them.
_WATCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[2:])
with open(sys.argv[1], "w") as file:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=file)
sys.exit(code)
"""


class Entry(NamedTuple):
    """A function in `contenders/`, its inputs, and the peer whose environment it needs."""

    function: str
    inputs: dict
    peer: str = ""


@dataclass
class Measure:
    """Seconds of the first call and the median of the others, and the process's peak memory."""

    cold: float
    warm: float | None
    megabytes: float
    result: dict = field(default_factory=dict, repr=False)


def race(*entries, repeats):
    """A measure for each entry, or None for a missing peer. They take turns."""
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            _Worker(entry, Path(folder, str(k))) if interpreter(entry.peer) else None
            for k, entry in enumerate(entries)
        ]
        for _ in range(1 + repeats):
            for worker in filter(None, workers):
                worker.take_turn()
        return [worker and worker.finish() for worker in workers]


class _Worker:
    def __init__(self, entry, stem):
        self.name, self.stem, self.seconds = entry.function, stem, []
        np.savez(f"{stem}-in.npz", **entry.inputs)
        script = Path(__file__).with_name("worker.py")
        command = [interpreter(entry.peer), script, self.name, f"{stem}-in.npz", f"{stem}-out.npz"]
        with stem.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.child = subprocess.Popen(
                _watched(command, stem), text=True, env=os.environ | _SETTINGS, **pipes
            )
        self._answer()

    def take_turn(self):
        if sum(self.seconds[1:]) < _PATIENCE:
            print(file=self.child.stdin, flush=True)
            self.seconds.append(float(self._answer()))

    def finish(self):
        self.child.stdin.close()
        megabytes = _wait(self.child, self.stem)
        self.child.stdout.close()
        with np.load(f"{self.stem}-out.npz") as result:
            return Measure(self.seconds[0], _median(self.seconds[1:]), megabytes, dict(result))

    def _answer(self):
        if not (line := self.child.stdout.readline()):
            raise RuntimeError(f"{self.name} failed:\n{self.stem.read_text()[-3000:]}")
        return line


def race_commands(*commands, repeats, settings=None):
    """Time whole processes, whose result is their output. Return None for a missing peer."""
    runs = [
        [command and _run(command, settings) for command in commands] for _ in range(repeats + 1)
    ]
    return [
        first
        and Measure(first.cold, _median([x.cold for x in rest]), first.megabytes, first.result)
        for first, *rest in zip(*runs, strict=True)
    ]


def _run(command, settings):
    with tempfile.TemporaryDirectory() as folder:
        out, log, start = Path(folder, "out"), Path(folder, "log"), time.perf_counter()
        with out.open("w") as stdout, log.open("w") as stderr:
            environment = os.environ | _SETTINGS | (settings or {})
            child = subprocess.Popen(
                _watched(command, log), stdout=stdout, stderr=stderr, env=environment
            )
        megabytes = _wait(child, log)
        return Measure(time.perf_counter() - start, None, megabytes, {"out": out.read_text()})


def _watched(command, log):
    return [sys.executable, "-S", "-c", _WATCHER, log.with_suffix(".peak"), *command]


def _wait(child, log):
    """The child's peak megabytes, once it has ended well."""
    if child.wait():
        raise RuntimeError(f"{child.args[5:]} failed:\n{log.read_text()[-3000:]}")
    return int(log.with_suffix(".peak").read_text()) / (1e6 if sys.platform == "darwin" else 976.6)


def _median(seconds):
    return statistics.median(seconds) if seconds else None
