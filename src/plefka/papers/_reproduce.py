"""Running the experiments of both papers, and collecting their results."""

import contextlib
import itertools
import platform
import zlib
from collections.abc import Callable, Mapping, Sequence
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

EXPERIMENT_BYTES = 1e5  # the bytes of memory that each experiment adds to a run
_COMPILER_BYTES = 5e8  # the bytes of memory that compiling one stage can take


@dataclass
class Reproduction:
    """One run of `plefka reproduce`, whose methods each add their results to it.

    `results` and `claims` depend only on the seed. `seconds` and `timed_claims` depend on timings
    too.
    """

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
        """Run the experiments of figures 3 to 16 of Peterson and Anderson, in float32."""
        count = self.experiments
        stages: dict[str, Stage] = {
            "validity, by sweeps": lambda key: _validity.convergence(jax.random.fold_in(key, 0)),
            "validity, by size": lambda key: _validity.size_dependence(key, count),
        }
        titles = [
            "comparing mean field (MFT) with a sampled Boltzmann machine (BM)",
            "measuring the mean-field error for each number of hidden units",
        ]
        learners = list(itertools.product(_learning.PROTOCOLS, _learning.SWEEPS))
        for name, algorithm in learners:
            experiment = _learning.experiment(_learning.PROTOCOLS[name], algorithm)
            stages[f"{name}, {algorithm.upper()}"] = partial(compile_sweep, experiment, count)
            titles.append(f"compiling the training: {_learning.TITLES[name]}, {algorithm.upper()}")
        runs: dict[str, dict[str, np.ndarray]] = {name: {} for name in _learning.PROTOCOLS}
        with jax.enable_x64(False):
            convergence, sizes, *sweeps = self._side_by_side(stages, titles)
            # The paper compares running times, so nothing else runs at the same time as these.
            self.announce("training and timing the networks")
            for (name, algorithm), run_sweep in zip(learners, sweeps, strict=True):
                found = run_sweep()
                runs[name][algorithm] = found.values
                self.seconds.setdefault(name, {})[algorithm] = found.seconds
        self.results["settings"]["peterson-anderson"] = _learning.settings()
        self.results |= _learning.summary(runs) | {"validity": convergence | {"by_size": sizes}}
        self.claims += _validity.claims(sizes) + _learning.claims(runs)
        self.timed_claims += _learning.timed_claims(runs, self.seconds)

    def kappen_rodriguez(self) -> None:
        """Run the experiments of figure 1 of Kappen and Rodríguez, in float64."""
        scales = np.array(_spin_glass.SCALES)

        def learn(method: str, _: PRNGKeyArray) -> dict[str, np.ndarray]:
            return _spin_glass.run_method(method, targets)

        stages = {f"SK models, {name}": partial(learn, name) for name in _spin_glass.METHODS}
        titles = [f"fitting SK models: {_spin_glass.PAPER_NAMES[x]}" for x in _spin_glass.METHODS]
        with jax.enable_x64(True):
            self.announce("generating Sherrington-Kirkpatrick (SK) models")
            targets = _spin_glass.draw_targets(self._key("SK models"), self.experiments, scales)
            runs = dict(zip(_spin_glass.METHODS, self._side_by_side(stages, titles), strict=True))
        settings = {"n": _spin_glass.SIZE, "J": scales, "J0": 0}
        self.results["settings"]["kappen-rodriguez"] = settings
        self.results |= _spin_glass.summary(runs, _spin_glass.SCALES)
        self.claims += _spin_glass.claims(runs)

    def open_questions(self) -> None:
        """Run an experiment on each question that the papers left open."""

        def answer(name: str, key: PRNGKeyArray) -> dict[str, Any]:
            with jax.enable_x64(name in ("ferromagnet", "higher-orders")):
                return QUESTIONS[name](key, self.experiments)

        stages = {f"open question: {name}": partial(answer, name) for name in QUESTIONS}
        answers = self._side_by_side(stages, [name.replace("-", " ") for name in stages])
        self.results["open_questions"] = dict(zip(QUESTIONS, answers, strict=True))

    def _key(self, stage: str) -> PRNGKeyArray:
        """Return the random key of a stage. It depends only on the seed and the stage's name."""
        return jax.random.fold_in(jax.random.key(self.seed), zlib.crc32(stage.encode()))

    def _side_by_side(self, stages: Mapping[str, Stage], titles: Sequence[str]) -> list[Any]:
        """Run the stages in parallel, and return their results in order.

        The title of the stage that is being waited for is announced. Titles are separate from the
        stages' names, because changing a name would change its random key. A stage spends most of
        its time compiling, so each thread runs whole stages.
        """
        threads = thread_count(_COMPILER_BYTES + EXPERIMENT_BYTES * self.experiments)
        found = map_in_threads(lambda name: stages[name](self._key(name)), stages, threads=threads)
        results = []
        with contextlib.closing(found):
            for title in titles:
                self.announce(title)
                results.append(next(found))
        return results


STAGES = {
    "peterson_anderson": 3 + len(_learning.PROTOCOLS) * len(_learning.SWEEPS),
    "kappen_rodriguez": 1 + len(_spin_glass.METHODS),
    "open_questions": len(QUESTIONS),
}
