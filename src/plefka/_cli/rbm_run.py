"""The training run of `plefka fit --hidden`, with its progress, checkpoints and final scores."""

import hashlib
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._free_energy.exact import Exact
from .._free_energy.plefka import TAP, Plefka, Weiss
from .._models.model import Model
from .._models.rbm import RBM
from .._sample.importance import annealed_importance_sampling
from .._solve.solve import solve
from .._support.memory import check_device_memory
from .._train.clamping import solve_clamped
from .._train.contrastive_divergence import ContrastiveDivergence
from .._train.inference import sampled_log_z
from .._train.persistent_means import PersistentMeans, tap_log_likelihood
from .._train.train import train
from ..io._store import read_saved, write_saved
from ..operators import Layered
from .console import progress, say

ESTIMATORS: dict[str, Any] = {
    "weiss": lambda: PersistentMeans(Weiss()),
    "tap": lambda: PersistentMeans(TAP()),
    "plefka-3": lambda: PersistentMeans(Plefka(3)),
    "cd": ContrastiveDivergence,
    "pcd": lambda: ContrastiveDivergence(persistent=True),
}
_STEPS, _STAGES, _STAGE_STEPS, _MAX_STEPS = 10_000, 20, 2000, 10**9
_MAX_SCORED, _MAX_SAMPLED, _MAX_EXACT = 2000, 500, 20
_UPPER_SCALE = 0.3


class Layer(NamedTuple):
    """The options for training hidden layers. None means that the default is used."""

    hidden: tuple[int, ...]
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    checkpoint: Path | None


def train_in_stages(
    rows: np.ndarray, method: str, seed: int, layer: Layer
) -> tuple[Any, dict[str, Any]]:
    """Train the model, and return it with a summary of the run.

    The steps are divided into stages of equal length. Progress is shown before each stage, and the
    checkpoint is written after it.
    """
    import optax

    batch, checkpoint = layer.batch_size or 32, layer.checkpoint
    rate = min(0.02, 0.5 / (rows.shape[1] * layer.hidden[0]) ** 0.5)
    # Persistent chains must mix faster than the model changes, or the weights diverge.
    rate = layer.learning_rate or (rate / 10 if method == "pcd" else rate)
    steps = _STEPS if layer.epochs is None else math.ceil(layer.epochs * len(rows) / batch)
    check_device_memory(
        40.0 * batch * (rows.shape[1] + sum(layer.hidden)),
        f"A batch of {batch:,} rows",
        "Lower --batch-size.",
    )
    if steps > _MAX_STEPS:
        raise ValueError(
            f"The training would take {steps:,} steps, but the limit is {_MAX_STEPS:,}. Lower "
            "--epochs."
        )
    stages = min(steps, max(_STAGES, math.ceil(steps / _STAGE_STEPS)))
    length = math.ceil(steps / stages)
    run: dict[str, Any] = {
        "seed": seed,
        "rows": [*rows.shape, hashlib.sha256(np.packbits(rows > 0).tobytes()).hexdigest()],
    }
    hidden = [*layer.hidden] if len(layer.hidden) > 1 else layer.hidden[0]
    run |= {"hidden_units": hidden, "method": method, "batch_size": batch}
    run |= {"learning_rate": rate, "steps": stages * length}

    start_key, key = jax.random.split(jax.random.key(seed))
    state: Any = _resumed(checkpoint, run)
    done = 0 if state is None else int(state.steps) // length
    model = _start(start_key, rows, layer.hidden) if state is None else state.model
    optimizer = optax.adam(optax.linear_schedule(rate, 0.0, stages * length))
    options: Any = {"steps": length, "batch_size": batch, "estimator": ESTIMATORS[method]()}
    scored, patterns = rows[:_MAX_SCORED], jnp.asarray(rows)
    with progress(stages - done) as announce:
        for stage in range(done, stages):
            announce(
                f"training; the TAP log-likelihood is {_monitor(model, scored):.3f} per row after "
                f"{stage * length:,} of {stages * length:,} steps"
            )
            state = train(state or model, patterns, optimizer, key=key, **options)
            model = state.model
            if not model.passes_checks():
                raise ValueError("The training diverged. Lower --learning-rate.")
            if checkpoint is not None:
                write_saved(checkpoint, state, run)
    summary = {name: run[name] for name in ("steps", "batch_size", "learning_rate")}
    return model, summary | {"tap_log_likelihood": _monitor(model, scored)}


def _start(key: Any, rows: np.ndarray, sizes: tuple[int, ...]) -> Any:
    machine = RBM.from_data(key, rows, sizes[0])
    if len(sizes) == 1:
        return machine
    size = sum(a * b for a, b in itertools.pairwise(sizes))
    check_device_memory(32.0 * size, f"A model with {size:,} couplings", "Lower --hidden.")
    upper = [
        jax.random.normal(jax.random.fold_in(key, k), shape) * _UPPER_SCALE / max(shape) ** 0.5
        for k, shape in enumerate(itertools.pairwise(sizes))
    ]
    fields = jnp.pad(machine.fields, (0, sum(sizes[1:])))
    return Model(machine.units, Layered([machine.weights, *upper]), fields)


def _resumed(checkpoint: Path | None, run: dict[str, Any]) -> Any:
    if checkpoint is None or not checkpoint.exists():
        return None
    saved = read_saved(checkpoint)
    if saved.training is None or saved.run is None:
        raise ValueError(
            f"{checkpoint} is not a checkpoint of plefka fit. Give --checkpoint another file name."
        )
    if changed := [name.replace("_", " ") for name in run if saved.run.get(name) != run[name]]:
        raise ValueError(
            f"The checkpoint {checkpoint} comes from a run that differs in its "
            f"{', '.join(changed)}. Repeat the command of that run to resume it, or delete the "
            "file to start again."
        )
    say(f"Note: Resuming from {checkpoint}, after {int(saved.training.steps):,} steps.")
    return saved.training


@jax.jit
def _clamped(model: RBM, rows: Any) -> Any:
    return solve_clamped(model, rows, Exact(), jnp.ones_like(model.offset)).potential.mean()


_monitor = jax.jit(tap_log_likelihood)


def final_scores(model: Any, rows: np.ndarray, held_out: np.ndarray, key: Any) -> dict[str, Any]:
    """Return the mean log-likelihoods, with log Z summed exactly or estimated by sampling."""
    first, *upper = model.operator.weights

    def clamped(rows: np.ndarray) -> Any:
        if not upper:
            return _clamped(model, rows)
        return sampled_log_z(model, jnp.asarray(rows[:_MAX_SAMPLED]), key, 1.0).mean()

    if not upper and min(first.shape) <= _MAX_EXACT:
        log_z, how = solve(model, Exact()).log_z, "enumeration"
    else:
        sampled = annealed_importance_sampling(model, key, steps=5000)
        log_z, how = sampled.log_z, f"sampling, ± {float(sampled.standard_error):.2g}"
        if sampled.effective_chains < 10:
            say(
                "Warning: The sampled log Z rests on fewer than 10 effective chains, so the "
                "log-likelihoods that use it may be too high."
            )
    scores = {"log_z_by": how, "log_likelihood": float(clamped(rows[:_MAX_SCORED]) - log_z)}
    if len(held_out):
        held_out = held_out[: _MAX_SAMPLED if upper else None]
        means = rows.sum(axis=0) / (len(rows) + 1)
        scores["held_out"] = float(clamped(held_out) - log_z)
        scores["held_out_independent"] = float(np.log((1 + held_out * means) / 2).sum(1).mean())
    return scores
