"""plefka fit --hidden"""

import math
from typing import Any

import jax
import numpy as np

from .. import io
from .._data.table import Table
from .._fit.result import fit_of_rbm
from .console import say, to_json
from .fit_report import conclude, fit_record, show_held_out, show_method
from .fit_run import Request
from .rbm_run import ESTIMATORS, Layer, final_scores, train_in_stages

_MAX_HELD_OUT = 2000
_WORSE = (
    "On held-out rows the model is worse than one with no couplings. Lower --learning-rate or "
    "--hidden, or use --method tap."
)


def sizes_of(hidden: str | None) -> tuple[int, ...]:
    """The hidden layers, from the visible one up."""
    sizes = [] if hidden is None else [size.strip() for size in hidden.split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"--hidden is {hidden!r}. Give a count of 1 or more, or several: 64,16.")
    return tuple(map(int, sizes))


def check_request(request: Request, layer: Layer) -> None:
    """Refuse, before the table is read, what a training does not offer."""
    if request.method not in ("auto", *ESTIMATORS):
        raise ValueError(
            f"There is no method {request.method!r} for hidden units. Choose from auto, "
            f"{', '.join(ESTIMATORS)}."
        )
    if len(layer.hidden) > 1 and request.method in ("cd", "pcd"):
        raise ValueError(f"--method {request.method} is for one hidden layer. Use tap or weiss.")
    others = request.settings | {"plot": request.plot, "bootstrap": request.resamples}
    if given := [name for name, value in others.items() if value is not None]:
        raise ValueError(f"--{given[0]} is for fits with no hidden units. Leave it out.")
    if layer.learning_rate is not None and not 0 < layer.learning_rate < math.inf:
        raise ValueError(f"--learning-rate is {layer.learning_rate}. Make it positive.")


def run(table: Table, request: Request, layer: Layer) -> None:
    """Train an RBM or a deep machine, report on it, and write the files that were asked for."""
    method = "tap" if request.method == "auto" else request.method
    with jax.enable_x64(False):
        rows, held_out = _split(table, request)
        model, scores = train_in_stages(rows, method, request.seed, layer)
        found = fit_of_rbm(model, table, method, len(rows))
        if request.out is not None:
            io.save(request.out, found)
        if request.edges is not None:
            io.write_edges(request.edges, found)
        if request.check:
            scores |= final_scores(model, rows, held_out, jax.random.key(request.seed))
    worse = scores.get("held_out", 0) < scores.get("held_out_independent", 0)
    warnings = [_WORSE] if worse else []
    if request.as_json:
        record = fit_record(found, len(table.spins), table.n_missing)
        print(
            to_json(
                record
                | {"n_hidden": sum(layer.hidden), "layers": layer.hidden}
                | scores
                | {"warnings": warnings}
            )
        )
    else:
        hidden = " + ".join(f"{size:,}" for size in layer.hidden)
        size = f"{len(rows):,} rows, {rows.shape[1]:,} visible and {hidden} hidden units"
        show_method(found, size)
        _show(scores)
    conclude(found, warnings)


def _split(table: Table, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows to train on, and those held out. Gaps are drawn from their column's mean."""
    generator = np.random.default_rng(request.seed)
    rows = table.spins[generator.permutation(len(table.spins))].astype(np.float32, order="C")
    if table.n_missing:
        means, gaps = rows.sum(axis=0) / np.count_nonzero(rows, axis=0), np.nonzero(rows == 0)
        rows[gaps] = np.where(generator.uniform(-1, 1, len(gaps[1])) < means[gaps[1]], 1, -1)
        say("Note: Missing cells were drawn at random from their columns, which weakens features.")
    held = min(len(rows) // 10, _MAX_HELD_OUT) if request.check else 0
    return rows[held:], rows[:held]


def _show(scores: dict[str, Any]) -> None:
    print(
        "{steps:,} steps of {batch_size:,} rows, from a learning rate of {learning_rate:.3g}.\n\n"
        "TAP log-likelihood: {tap_log_likelihood:.5f} nats a row".format(**scores)
    )
    if "log_z_by" in scores:
        print("Mean log-likelihood, by {log_z_by}: {log_likelihood:.5f}".format(**scores))
    if "held_out" in scores:
        show_held_out("log-likelihood", scores["held_out"], scores["held_out_independent"])
