"""Peterson and Anderson, section 4: mean-field learning against the stochastic machine.

The names follow the paper. MFT is mean-field learning, and BM the stochastic Boltzmann machine. A
cycle is one update of the couplings, from one set of input patterns. A cycle is completed if the
network gives the right output for all its patterns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._sample.schedule import Schedule
from .._train.annealed import HeatBath, ProductOfMeans
from .._train.train import train
from ._claims import Claim, Interval, about, above, below, bootstrap, percentage
from ._tasks import Task, encoder, parity, symmetry

CYCLES = 500
TEMPERATURES = (30, 25, 20, 15, 10, 5, 1, 0.5)
SWEEPS = {"mft": (1,) * 8, "bm": (1, 2, 4, 8, 8, 8, 16, 16)}  # eqs. 4.2 and 4.1
WINDOW = 25  # the curves of completed cycles are averaged over this many cycles
STREAK = 300  # a task counts as learned after this many consecutive correct patterns


class Protocol(NamedTuple):
    """The paper's settings for one task. The dicts have an entry for each algorithm."""

    task: Task
    rates: dict[str, float]
    initial_scales: dict[str, float]
    batch_size: int | None = None

    @property
    def streak(self) -> int:
        """The number of consecutive completed cycles after which the task counts as learned."""
        return -(-STREAK // (self.batch_size or len(self.task.data)))


_RATES, _HALVED, _TINY = {"mft": 1.0, "bm": 2.0}, {"mft": 0.5, "bm": 1.0}, {"mft": 5e-4, "bm": 0.0}
PROTOCOLS = {
    "xor": Protocol(parity(2), _RATES, _RATES),
    "encoder-4-2-4": Protocol(encoder(4, n_hidden=2), _HALVED, _TINY),
    "encoder-4-3-4": Protocol(encoder(4, n_hidden=3), _HALVED, _TINY),
    "symmetry": Protocol(symmetry(6), _RATES, _RATES, batch_size=10),
}
TITLES = {
    "xor": "XOR",
    "encoder-4-2-4": "4-2-4 encoder",
    "encoder-4-3-4": "4-3-4 encoder",
    "symmetry": "Line symmetry",
}


def experiment(
    protocol: Protocol, algorithm: str, cycles: int = CYCLES
) -> Callable[[Array], Array]:
    """Return a function that trains a network from a key, and says which cycles were completed."""
    import optax

    schedule = Schedule(np.asarray(TEMPERATURES, np.float32), SWEEPS[algorithm])

    def run(key: PRNGKeyArray) -> Array:
        task, (model_key, train_key) = protocol.task, jax.random.split(key)
        training = train(
            task.random_model(model_key, protocol.initial_scales[algorithm], dtype=np.float32),
            task.data,
            optax.sgd(protocol.rates[algorithm]),
            key=train_key,
            steps=cycles,
            n_inputs=task.n_inputs,
            estimator=(ProductOfMeans if algorithm == "mft" else HeatBath)(schedule),
            mask=task.mask,
            batch_size=protocol.batch_size,
            weights=task.weights,
        )
        return training.errors == 0

    return run


def has_learned(completed: np.ndarray, streak: int) -> np.ndarray:
    """Return whether each experiment has completed `streak` consecutive cycles, at each cycle."""
    return np.logical_or.accumulate(_trailing_sum(completed, streak) == streak, axis=-1)


def completed_curve(completed: np.ndarray) -> np.ndarray:
    """Return the percentage of completed cycles, as a moving average over `WINDOW` cycles."""
    cycles = np.arange(1, completed.shape[1] + 1)
    return 100 * _trailing_sum(completed.mean(axis=0), WINDOW) / np.minimum(cycles, WINDOW)


def _trailing_sum(values: np.ndarray, length: int) -> np.ndarray:
    sums = np.cumsum(values, axis=-1)
    sums[..., length:] -= sums[..., :-length].copy()
    return sums


def speed_up(runs: dict[str, np.ndarray], costs: dict[str, float]) -> Interval:
    """Return BM's cost divided by MFT's, to reach 90% of BM's final rate of completed cycles."""

    def ratio(mft: np.ndarray, bm: np.ndarray) -> float:
        curves = {"mft": completed_curve(mft), "bm": completed_curve(bm)}
        level = 0.9 * curves["bm"][-1]
        if level <= 0 or curves["mft"].max() < level:
            return np.nan
        spent = {name: costs[name] * (1 + np.argmax(c >= level)) for name, c in curves.items()}
        return spent["bm"] / spent["mft"]

    return bootstrap(ratio, runs["mft"], runs["bm"])


def summary(runs: dict[str, dict[str, np.ndarray]]) -> dict[str, Any]:
    """Return the percentage of experiments that learned, and the curves of figures 8 to 16."""
    results: dict[str, Any] = {"learned": {}, "curves": {}}
    for name, by_algorithm in runs.items():
        results["learned"][name], results["curves"][name] = {}, {}
        for algorithm, completed in by_algorithm.items():
            learned = (
                100 * has_learned(completed, PROTOCOLS[name].streak).sum(axis=0) / len(completed)
            )
            results["learned"][name][algorithm] = learned[-1]
            results["curves"][name][algorithm] = {
                "sweeps_per_cycle": sum(SWEEPS[algorithm]),
                "completed": completed_curve(completed).round(3),
                "learned": learned,
            }
    return results


def settings() -> dict[str, Any]:
    """Return the settings of the experiments, which are recorded in results.json."""
    tasks = {
        name: {k: v for k, v in p._asdict().items() if k != "task"} for name, p in PROTOCOLS.items()
    }
    return {"cycles": CYCLES, "temperatures": TEMPERATURES, "sweeps": SWEEPS, "tasks": tasks}


def claims(runs: dict[str, dict[str, np.ndarray]]) -> list[Claim]:
    """Test the claims of section 4, except those that depend on timings."""
    history = {
        name: {k: has_learned(completed, PROTOCOLS[name].streak) for k, completed in run.items()}
        for name, run in runs.items()
    }
    final = {name: {k: h[:, -1] for k, h in both.items()} for name, both in history.items()}

    def gain(name: str) -> Interval:
        return bootstrap(lambda mft, bm: mft.mean() / bm.mean(), *final[name].values())

    waits = [np.sum(~history["xor"][k], axis=1) for k in ("mft", "bm")]
    sooner = bootstrap(lambda mft, bm: bm.mean() - mft.mean(), *waits)
    oftener = bootstrap(lambda mft, bm: 100 * (mft.mean() - bm.mean()), *final["xor"].values())
    costs = {algorithm: float(sum(sweeps)) for algorithm, sweeps in SWEEPS.items()}
    ratio, learned = "ratio of success rates", "% that learned"
    return [
        above("XOR: MFT learns sooner than BM", "cycles saved", sooner),
        above("XOR: MFT learns more often than BM", "percentage points gained", oftener),
        about(
            "4-2-4 encoder: MFT learns nearly 3 times as often",
            ratio,
            gain("encoder-4-2-4"),
            2.5,
            3,
        ),
        about(
            "4-3-4 encoder: MFT nearly always learns",
            learned,
            percentage(final["encoder-4-3-4"]["mft"]),
            95,
            100,
        ),
        about(
            "4-3-4 encoder: MFT learns 2.5 times as often", ratio, gain("encoder-4-3-4"), 2.5, 2.5
        ),
        about(
            "Line symmetry: MFT learns in nearly 90% of runs",
            learned,
            percentage(final["symmetry"]["mft"]),
            85,
            90,
        ),
        below(
            "Line symmetry: BM learns in under 20% of runs",
            learned,
            percentage(final["symmetry"]["bm"]),
            20,
        ),
        *(_faster(name, "sweeps", speed_up(run, costs)) for name, run in runs.items()),
    ]


def timed_claims(runs: dict[str, dict], seconds: dict[str, dict[str, float]]) -> list[Claim]:
    """Test the claimed speed-up in wall time. The interval ignores the noise of the timings."""
    return [_faster(name, "wall time", speed_up(run, seconds[name])) for name, run in runs.items()]


def _faster(task: str, cost: str, found: Interval) -> Claim:
    claim = f"{TITLES[task]}: MFT is 10 to 30 times faster"
    return about(claim, f"speed-up in {cost}", found, 10, 30)
