"""Running the protocols of both papers, and gathering their results."""

import contextlib
import itertools
import platform
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._support.device import default_device
from .._support.threads import map_in_threads, thread_count
from .._sweep.sweep import compile_sweep
from . import _learning, _spin_glass, _validity
from ._claims import Claim
from ._open_questions import QUESTIONS

Stage = Callable[[PRNGKeyArray], Any]

EXPERIMENT_BYTES = 1e5  # the memory that each experiment adds to a run
_COMPILER_BYTES = 5e8  # the memory that compiling one stage can take


@dataclass
class Reproduction:
    """One reproduction. `results` and `claims` depend on the seed alone, unlike the timings."""

    seed: int
    experiments: int
    announce: Callable[[str], None]
    results: dict[str, Any] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    timed_claims: list[Claim] = field(default_factory=list)

    def __post_init__(self) -> None:
        versions = {name: version(name) for name in ("plefka", "jax", "equinox", "optax", "numpy")}
        self.results = {
            "seed": self.seed,
            "settings": {"experiments": self.experiments, "device": default_device().device_kind},
            "versions": {"python": platform.python_version(), **versions},
        }

    def peterson_anderson(self) -> None:
        """Figures 3 to 16, in float32."""
        count = self.experiments
        stages: dict[str, Stage] = {
            "validity, by sweeps": lambda key: _validity.convergence(jax.random.fold_in(key, 0)),
            "validity, by size": lambda key: _validity.size_dependence(key, count),
        }
        learners = list(itertools.product(_learning.PROTOCOLS, _learning.SWEEPS))
        for name, algorithm in learners:
            experiment = _learning.experiment(_learning.PROTOCOLS[name], algorithm)
            stages[f"{name}, {algorithm.upper()}"] = partial(compile_sweep, experiment, count)
        runs: dict[str, dict[str, np.ndarray]] = {name: {} for name in _learning.PROTOCOLS}
        with jax.enable_x64(False):
            convergence, sizes, *sweeps = self._side_by_side(stages)
            # The paper compares running times, so these run one at a time, with nothing beside.
            self.announce("learning")
            for (name, algorithm), run_sweep in zip(learners, sweeps, strict=True):
                found = run_sweep()
                runs[name][algorithm] = found.values
                self.seconds.setdefault(name, {})[algorithm] = found.seconds
        self.results["settings"]["peterson-anderson"] = _learning.settings()
        self.results |= _learning.summary(runs) | {"validity": convergence | {"by_size": sizes}}
        self.claims += _validity.claims(sizes) + _learning.claims(runs)
        self.timed_claims += _learning.timed_claims(runs, self.seconds)

    def kappen_rodriguez(self) -> None:
        """Figure 1, in float64."""
        scales = np.array(_spin_glass.SCALES)

        def learn(method: str, _: PRNGKeyArray) -> dict[str, np.ndarray]:
            return _spin_glass.run_method(method, targets)

        stages = {f"SK models, {name}": partial(learn, name) for name in _spin_glass.METHODS}
        with jax.enable_x64(True):
            self.announce("SK models")
            targets = _spin_glass.draw_targets(self._key("SK models"), self.experiments, scales)
            runs = dict(zip(_spin_glass.METHODS, self._side_by_side(stages), strict=True))
        settings = {"n": _spin_glass.SIZE, "J": scales, "J0": 0}
        self.results["settings"]["kappen-rodriguez"] = settings
        self.results |= _spin_glass.summary(runs, _spin_glass.SCALES)
        self.claims += _spin_glass.claims(runs)

    def open_questions(self) -> None:
        """One result for each question."""

        def answer(name: str, key: PRNGKeyArray) -> dict[str, Any]:
            with jax.enable_x64(name in ("ferromagnet", "higher-orders")):
                return QUESTIONS[name](key, self.experiments)

        stages = {f"open question: {name}": partial(answer, name) for name in QUESTIONS}
        answers = self._side_by_side(stages)
        self.results["open_questions"] = dict(zip(QUESTIONS, answers, strict=True))

    def _key(self, stage: str) -> PRNGKeyArray:
        """Return the key of a stage, which does not depend on what else is run."""
        return jax.random.fold_in(jax.random.key(self.seed), zlib.crc32(stage.encode()))

    def _side_by_side(self, stages: Mapping[str, Stage]) -> list[Any]:
        """Return the result of each stage, and announce the one that is being waited for.

        A stage spends most of its time compiling, so whole stages are shared among the threads.
        """
        threads = thread_count(_COMPILER_BYTES + EXPERIMENT_BYTES * self.experiments)
        found = map_in_threads(lambda name: stages[name](self._key(name)), stages, threads=threads)
        results = []
        with contextlib.closing(found):
            for name in stages:
                self.announce(name)
                results.append(next(found))
        return results


STAGES = {
    "peterson_anderson": 3 + len(_learning.PROTOCOLS) * len(_learning.SWEEPS),
    "kappen_rodriguez": 1 + len(_spin_glass.METHODS),
    "open_questions": len(QUESTIONS),
}
