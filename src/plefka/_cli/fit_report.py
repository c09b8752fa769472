"""What `plefka fit` prints."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import typer

from .._data.table import listed
from .._fit.diagnostics.analysis import Analysis
from .._fit.diagnostics.bootstrap import Intervals
from .._fit.diagnostics.correlations import in_words
from .._fit.diagnostics.networks import Strength
from .._fit.kinds.kind import Kind
from .._fit.methods.table import kind_for
from .._fit.result import Fit
from ..io._export import is_directed, is_of_spins, strongest_first
from ..units._base import are_categories
from .console import say, show_table

_MAX_COLUMNS, _MAX_PAIRS = 30, 10
Cells = list[list[str]]  # a table, with its header first


def kind_of_model(found: Fit) -> Kind:
    """The kind of data that it was fitted to."""
    if is_of_spins(found.model):
        return kind_for(False, False)
    categorical = are_categories(found.model.units)
    return kind_for(categorical, not categorical)


def fit_record(found: Fit, rows: int, n_missing: int) -> dict[str, Any]:
    """A fit, for --json."""
    settings = ("method", "reason", "pseudocount", "l2", "l1", "converged", "rootless", "notes")
    if found.method.startswith("dbm"):
        couplings, fields = found.model.operator.weights, found.model.fields
    elif found.method.startswith("rbm"):
        couplings, fields = found.model.weights, found.model.fields
    else:
        couplings, fields = kind_of_model(found).parts(found.model)
    return {
        "names": found.names,
        "coding": found.coding,
        "fields": fields,
        "couplings": couplings,
        **({"potential": found.model.potential} if found.method == "k-pairwise" else {}),
        "n_samples": rows,
        "n_missing": n_missing,
        **{name: getattr(found, name) for name in settings},
    }


def analysis_record(done: Analysis) -> dict[str, Any]:
    """A fit with its diagnostics, for --json."""
    record = fit_record(done.fit, done.rows, done.n_missing) | done.figures
    if done.intervals:
        record["intervals"] = {k: x for k, x in vars(done.intervals).items() if "draws" not in k}
    if done.strength:
        record["centrality"] = vars(done.strength)
    return record | {"warnings": done.warnings}


def show_fit(done: Analysis) -> None:
    """Print the method, the figures of its check, the columns and the strongest pairs."""
    found, rows, figures, intervals = done.fit, done.rows, done.figures, done.intervals
    n, kind = len(found.names), kind_of_model(found).name
    size = f"{rows:,} {'transitions' if is_directed(found.model) else 'rows'}"
    show_method(found, f"{size}, {n:,} {'spins' if kind == 'binary' else f'{kind} columns'}")
    if figures.get("block_length", 1) > 1:
        print(
            "Rows are held out and resampled in blocks of {block_length:,}. They are worth about "
            "{effective_rows:,.0f} independent rows.".format(**figures)
        )
    if "held_out" in figures:
        print()
        if figures.get("log_likelihood") is not None:
            error = f" ± {x:.2g}" if (x := figures["log_likelihood_error"]) else ""
            print(f"Mean log-likelihood: {figures['log_likelihood']:.5f}{error} nats per row")
        show_held_out(figures["measure"], figures["held_out"], figures["held_out_independent"])
    if "correlations" in figures:
        print(in_words(figures["correlations"]))
    if "moments_by" in figures:
        print(
            "RMS error by {moments_by} (sampling error): means {means_error:.2g} "
            "({means_noise:.2g}), covariances {covariance_error:.2g} "
            "({covariance_noise:.2g})".format(**figures)
        )
        whose = " of the penalised model" if figures["is_penalised"] else ""
        line = "Entropy{}: {entropy:.4g} nats; multi-information: {multi_information:.4g}"
        if whose and figures["multi_information_bound"] is not None:
            line += " (with no penalty, at least {multi_information_bound:.4g})"
        print(line.format(whose, **figures))
    columns, pairs = _state_tables(found) if kind == "categorical" else _tables(found, intervals)
    if done.strength:
        columns = _with_centrality(columns, done.strength)
    print()
    show_table(columns[0], columns[1:])
    if n > _MAX_COLUMNS:
        print(f"and {n - _MAX_COLUMNS:,} more; --json lists them all")
    if done.strength:
        print(
            f"\nStability (the CS coefficient): {done.strength.stability:.2f} for strength, "
            f"{done.strength.influence_stability:.2f} for expected influence."
        )
    if pairs[1:]:
        print()
        show_table(pairs[0], pairs[1:])


def _with_centrality(columns: Cells, found: Strength) -> Cells:
    """Add each centrality that the table of columns lacks."""
    for title, values in ("Strength", found.strengths), ("Expected influence", found.influences):
        if title not in columns[0]:
            cells = [title, *(f"{value:.4f}" for value in values)]
            columns = [[*row, cell] for row, cell in zip(columns, cells, strict=False)]
    return columns


def _tables(found: Fit, intervals: Intervals | None) -> tuple[Cells, Cells]:
    parts = dict(zip(("couplings", "fields"), kind_of_model(found).parts(found.model), strict=True))

    def cells(part: str, *index: int) -> list[str]:
        value = f"{np.asarray(parts[part])[index]:+.4f}"
        if intervals is None:
            return [value]
        low, high = (end[index] for end in getattr(intervals, part))
        return [value, f"{low:+.3f} to {high:+.3f}"]

    names, extra = found.names, ["95% interval"] if intervals else []
    shown, strengths = range(min(len(names), _MAX_COLUMNS)), np.abs(parts["couplings"]).sum(axis=1)
    if parts["fields"].ndim == 1:
        columns = [["Spin", "-1 is", "+1 is", "Field", *extra]]
        columns += [[names[i], *found.coding[i], *cells("fields", i)] for i in shown]
    else:
        columns = [["Column", "Strength"], *([names[i], f"{strengths[i]:.4f}"] for i in shown)]
    directed = is_directed(found.model)
    pairs = [[*(("Strongest from", "To") if directed else ("Strongest pairs", "")), "Coupling"]]
    pairs[0] += extra
    for i, j in strongest_first(found.model)[0][:_MAX_PAIRS]:
        pairs.append([names[i], names[j], *cells("couplings", *((j, i) if directed else (i, j)))])
    return columns, pairs


def _state_tables(found: Fit) -> tuple[Cells, Cells]:
    names, coding, couplings = found.names, found.coding, np.asarray(found.model.couplings)
    columns = [[x, listed(list(y), 8)] for x, y in zip(names[:_MAX_COLUMNS], coding, strict=False)]
    pairs = [["Strongest pairs", "", "Strength", "Most favoured"]]
    for (i, j), strength in zip(
        *(x[:_MAX_PAIRS] for x in strongest_first(found.model)), strict=True
    ):
        block = couplings[i, :, j]
        a, b = np.unravel_index(block.argmax(), block.shape)
        favoured = f"{coding[i][a]} with {coding[j][b]} ({block[a, b]:+.3f})"
        pairs.append([names[i], names[j], f"{strength:.4f}", favoured])
    return [["Column", "Levels"], *columns], pairs


def show_method(found: Fit, size: str) -> None:
    """The first lines of a report."""
    penalties = {name: float(getattr(found, name)) for name in ("pseudocount", "l2", "l1")}
    settings = "".join(f", {name} {value:.3g}" for name, value in penalties.items() if value)
    print(f"{size}. Method: {found.method}{settings}.")
    if found.reason:
        print(f"Why: {found.reason}.")


def show_held_out(measure: str, held_out: float, held_out_independent: float) -> None:
    """The held-out score beside its baseline."""
    held = f"{held_out:.5f}" if math.isfinite(held_out) else "not available"
    print(f"Held-out {measure}: {held} (no couplings: {held_out_independent:.5f})")


def conclude(found: Fit, warnings: Sequence[str]) -> None:
    """Give the warnings, and fail if the fit did."""
    for warning in warnings:
        say(f"Warning: {warning}")
    if not found.converged:
        say("Error: the fit did not converge, so no file was written for it.")
        raise typer.Exit(1)
