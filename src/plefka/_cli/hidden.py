"""plefka fit --hidden"""

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._data.table import Table
from .._fit.result import Fit
from .._free_energy.exact import Exact
from .._free_energy.plefka import TAP, Plefka, Weiss
from .._models.rbm import RBM
from .._sample.importance import annealed_importance_sampling
from .._solve.solve import solve
from .._train.held import solve_held
from .._train.restricted import ContrastiveDivergence, PersistentMeans
from .._train.train import train
from ..io._store import read_saved, write_saved
from .console import progress, say

ESTIMATORS: dict[str, Any] = {
    "weiss": lambda: PersistentMeans(Weiss()),
    "tap": lambda: PersistentMeans(TAP()),
    "plefka-3": lambda: PersistentMeans(Plefka(3)),
    "cd": ContrastiveDivergence,
    "pcd": lambda: ContrastiveDivergence(persistent=True),
}
_STEPS, _STAGES, _STAGE_STEPS = 10_000, 20, 2000
_MAX_SCORED, _MAX_EXACT = 2000, 20


class Settings(NamedTuple):
    """All that decides a training's result, besides the rows. None stands for a default."""

    hidden: int
    method: str
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    seed: int
    check: bool


def check_settings(settings: Settings) -> None:
    """Refuse bad ones, before the table is read."""
    if settings.method not in ("auto", *ESTIMATORS):
        raise ValueError(
            f"There is no method {settings.method!r} for hidden units. Choose from auto, "
            f"{', '.join(ESTIMATORS)}."
        )
    if settings.learning_rate is not None and not 0 < settings.learning_rate < math.inf:
        raise ValueError(f"--learning-rate is {settings.learning_rate}. Make it positive.")


def train_table(
    table: Table, settings: Settings, checkpoint: Path | None
) -> tuple[Fit, dict[str, Any]]:
    """The trained RBM with the table's names, and its scores. A checkpoint is taken up."""
    import optax

    rows, held_out = _split(table, settings)
    method = "tap" if settings.method == "auto" else settings.method
    batch = settings.batch_size or 32
    rate = settings.learning_rate or min(0.02, 0.5 / (rows.shape[1] * settings.hidden) ** 0.5)
    steps = _STEPS if settings.epochs is None else math.ceil(settings.epochs * len(rows) / batch)
    stages = min(steps, max(_STAGES, math.ceil(steps / _STAGE_STEPS)))
    length = math.ceil(steps / stages)
    run = {"rows": hashlib.sha256(table.spins.tobytes()).hexdigest(), "columns": rows.shape[1]}
    run |= settings._replace(method=method, batch_size=batch, learning_rate=rate)._asdict()

    start_key, key, check_key = jax.random.split(jax.random.key(settings.seed), 3)
    state: Any = _resumed(checkpoint, run)
    done = 0 if state is None else int(state.steps) // length
    model = RBM.from_data(start_key, rows, settings.hidden) if state is None else state.model
    optimizer = optax.adam(optax.linear_schedule(rate, 0.0, stages * length))
    options: Any = {"steps": length, "batch_size": batch, "estimator": ESTIMATORS[method]()}
    scored, patterns = rows[:_MAX_SCORED], jnp.asarray(rows)
    with progress(stages - done) as announce:
        for _ in range(done, stages):
            announce(f"TAP log-likelihood {float(_monitor(model, scored)):.3f}")
            state = train(state or model, patterns, optimizer, key=key, **options)
            model = state.model
            if not model._is_valid():
                raise ValueError("The training diverged. Lower --learning-rate.")
            if checkpoint is not None:
                write_saved(checkpoint, state, run)

    scores = {"n_hidden": settings.hidden, "steps": stages * length, "learning_rate": rate}
    scores["tap_log_likelihood"] = float(_monitor(model, scored))
    if settings.check:
        scores |= _scores(model, rows, held_out, check_key)
    return _as_fit(model, table, method, len(rows)), scores


def _split(table: Table, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows to train on, and those held out. Gaps are drawn from their column's mean."""
    generator = np.random.default_rng(settings.seed)
    rows = table.spins[generator.permutation(len(table.spins))].astype(np.float32)
    if table.n_missing:
        means, gaps = rows.sum(axis=0) / np.count_nonzero(rows, axis=0), np.nonzero(rows == 0)
        rows[gaps] = np.where(generator.uniform(-1, 1, len(gaps[1])) < means[gaps[1]], 1, -1)
        say("Note: Missing cells were drawn at random from their columns, which weakens features.")
    held = min(len(rows) // 10, _MAX_SCORED) if settings.check else 0
    return rows[held:], rows[:held]


def _resumed(checkpoint: Path | None, run: dict[str, Any]) -> Any:
    if checkpoint is None or not checkpoint.exists():
        return None
    saved = read_saved(checkpoint)
    if saved.training is None or saved.run is None:
        raise ValueError(f"{checkpoint} is no checkpoint of this command. Name another file.")
    if changed := [name.replace("_", " ") for name in run if saved.run.get(name) != run[name]]:
        raise ValueError(
            f"The checkpoint {checkpoint} is of a run that differs in its {', '.join(changed)}. "
            "Repeat that run's command, or remove the file to start afresh."
        )
    say(f"Note: Resuming from {checkpoint}, after {int(saved.training.steps):,} steps.")
    return saved.training


@jax.jit
def _clamped(model: RBM, rows: Any) -> Any:
    return solve_held(model, rows, Exact(), jnp.ones_like(model.offset)).potential.mean()


def _monitor(model: RBM, rows: np.ndarray) -> Any:
    return _clamped(model, rows) - solve(model, TAP(), max_steps=200).log_z


def _scores(model: RBM, rows: np.ndarray, held_out: np.ndarray, key: Any) -> dict[str, Any]:
    if min(model.weights.shape) <= _MAX_EXACT:
        log_z, how = solve(model, Exact()).log_z, "enumeration"
    else:
        sampled = annealed_importance_sampling(model, key, n_steps=5000)
        log_z, how = sampled.log_z, f"sampling, ± {float(sampled.standard_error):.2g}"
        if sampled.effective_chains < 10:
            say("Warning: Few chains carry the sampled log Z, so both scores may be too high.")
    scores = {"log_z_by": how, "log_likelihood": float(_clamped(model, rows[:_MAX_SCORED]) - log_z)}
    if len(held_out):
        means = rows.sum(axis=0) / (len(rows) + 1)
        scores["held_out"] = float(_clamped(model, held_out) - log_z)
        scores["held_out_independent"] = float(np.log((1 + held_out * means) / 2).sum(1).mean())
    return scores


def _as_fit(model: RBM, table: Table, method: str, count: int) -> Fit:
    zero = jnp.zeros_like(model.offset)
    hidden = [f"hidden {k + 1}" for k in range(len(model.hidden_fields))]
    return Fit(
        model,
        converged=zero == 0,
        residual=zero,
        rootless=zero.astype(jnp.int32),
        n_samples=zero + count,
        pseudocount=zero,
        l2=zero,
        l1=zero,
        method=method,
        reason="",
        names=(*table.names, *hidden),
        coding=(*table.coding, *[("-1", "1")] * len(hidden)),
        notes=table.notes,
        _tol=zero,
        _mask=None,
        _signature=None,
    )
