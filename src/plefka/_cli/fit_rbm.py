"""`plefka fit --hidden`: train a model with hidden units, and print the report."""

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
    "The model scores worse on held-out rows than a model with no couplings. Lower "
    "--learning-rate or --hidden, or use --method tap."
)


def sizes_of(hidden: str | None) -> tuple[int, ...]:
    """Parse `--hidden` into the sizes of the hidden layers, starting next to the visible layer."""
    sizes = [] if hidden is None else [size.strip() for size in hidden.split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(
            f"--hidden is {hidden!r}. Give a positive number of units, such as 32, or a number "
            "for each layer, such as 64,16."
        )
    return tuple(map(int, sizes))


def check_request(request: Request, layer: Layer) -> None:
    """Raise an error if an option does not apply to a model with hidden units."""
    if request.method not in ("auto", *ESTIMATORS):
        raise ValueError(
            f"There is no method {request.method!r} for hidden units. Set --method to one of auto, "
            f"{', '.join(ESTIMATORS)}."
        )
    if len(layer.hidden) > 1 and request.method in ("cd", "pcd"):
        raise ValueError(
            f"--method {request.method} trains only one hidden layer. Use --method tap or "
            "--method weiss."
        )
    others = request.settings | {"plot": request.plot, "bootstrap": request.resamples}
    if given := [name for name, value in others.items() if value is not None]:
        raise ValueError(f"--{given[0]} cannot be combined with --hidden. Leave one of them out.")
    if layer.learning_rate is not None and not 0 < layer.learning_rate < math.inf:
        raise ValueError(
            f"--learning-rate is {layer.learning_rate}, but must be positive and finite."
        )


def run(table: Table, request: Request, layer: Layer) -> None:
    """Train a restricted or deep Boltzmann machine, print the report, and write the files."""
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
        aside = f" ({len(held_out):,} more were held out)" if len(held_out) else ""
        size = f"{len(rows):,} rows{aside}, {rows.shape[1]:,} visible and {hidden} hidden units"
        show_method(found, size)
        _show(scores)
    conclude(found, warnings)


def _split(table: Table, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle the rows, and return the training rows and the held-out rows.

    Each missing value is drawn at random, with the mean of its column.
    """
    generator = np.random.default_rng(request.seed)
    rows = table.spins[generator.permutation(len(table.spins))].astype(np.float32, order="C")
    if table.n_missing:
        means, missing = rows.sum(axis=0) / np.count_nonzero(rows, axis=0), np.nonzero(rows == 0)
        draws = generator.uniform(-1, 1, len(missing[1]))
        rows[missing] = np.where(draws < means[missing[1]], 1, -1)
        say(
            "Note: Each missing value was drawn at random from the other values in its column. "
            "This weakens the correlations that the hidden units can learn."
        )
    n_held_out = min(len(rows) // 10, _MAX_HELD_OUT) if request.check else 0
    return rows[n_held_out:], rows[:n_held_out]


def _show(scores: dict[str, Any]) -> None:
    print(
        "Trained for {steps:,} steps with {batch_size:,} rows per step, and an initial learning "
        "rate of {learning_rate:.3g}.\n\nTraining log-likelihood in the TAP approximation: "
        "{tap_log_likelihood:.5f} nats per row".format(**scores)
    )
    if "log_z_by" in scores:
        line = "Training log-likelihood: {log_likelihood:.5f} nats per row (log Z by {log_z_by})"
        print(line.format(**scores))
    if "held_out" in scores:
        show_held_out("log-likelihood", scores["held_out"], scores["held_out_independent"])
