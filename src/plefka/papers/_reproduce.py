"""Running the protocols of both papers, and gathering their results."""

import platform
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from . import _learning, _spin_glass, _validity
from ._claims import Claim
from ._open_questions import QUESTIONS


@dataclass
class Run:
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
            "settings": {"experiments": self.experiments, "device": jax.devices()[0].device_kind},
            "versions": {"python": platform.python_version(), **versions},
        }

    def stage(self, name: str) -> PRNGKeyArray:
        """Announce a stage and give its key, which does not depend on what else is run."""
        self.announce(name)
        return jax.random.fold_in(jax.random.key(self.seed), zlib.crc32(name.encode()))

    def peterson_anderson(self) -> None:
        """Figures 3 to 16, in float32."""
        runs: dict[str, dict[str, np.ndarray]] = {name: {} for name in _learning.PROTOCOLS}
        with jax.enable_x64(False):
            key = self.stage("validity, by sweeps")
            convergence = _validity.convergence(jax.random.fold_in(key, 0))
            sizes = _validity.size_dependence(self.stage("validity, by size"), self.experiments)
            for name in runs:
                self.seconds[name] = {}
                for algorithm in _learning.SWEEPS:
                    key = self.stage(f"{name}, {algorithm.upper()}")
                    run = _learning.run_experiments(name, algorithm, key, self.experiments)
                    runs[name][algorithm], self.seconds[name][algorithm] = run.values, run.seconds
        self.results["settings"]["peterson-anderson"] = _learning.settings()
        self.results |= _learning.summary(runs) | {"validity": convergence | {"by_size": sizes}}
        self.claims += _validity.claims(sizes) + _learning.claims(runs)
        self.timed_claims += _learning.timed_claims(runs, self.seconds)

    def kappen_rodriguez(self) -> None:
        """Figure 1, in float64."""
        scales, runs = np.array(_spin_glass.SCALES), {}
        with jax.enable_x64(True):
            targets = _spin_glass.draw_targets(self.stage("SK models"), self.experiments, scales)
            for method in _spin_glass.METHODS:
                self.announce(f"SK models, {method}")
                runs[method] = _spin_glass.run_method(method, targets)
        settings = {"n": _spin_glass.SIZE, "J": scales, "J0": 0}
        self.results["settings"]["kappen-rodriguez"] = settings
        self.results |= _spin_glass.summary(runs, _spin_glass.SCALES)
        self.claims += _spin_glass.claims(runs)

    def open_questions(self) -> None:
        """One result for each question."""
        answers = self.results["open_questions"] = {}
        for name, question in QUESTIONS.items():
            with jax.enable_x64(name in ("ferromagnet", "higher-orders")):
                answers[name] = question(self.stage(f"open question: {name}"), self.experiments)


STAGES = {
    "peterson_anderson": 2 + len(_learning.PROTOCOLS) * len(_learning.SWEEPS),
    "kappen_rodriguez": 1 + len(_spin_glass.METHODS),
    "open_questions": len(QUESTIONS),
}
