"""The report of `plefka fit`, as text and as JSON."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import typer

from .._data.table import listed
from .._fit.diagnostics.analysis import Analysis
from .._fit.diagnostics.bootstrap import Intervals
from .._fit.diagnostics.correlations import in_words
from .._fit.diagnostics.networks import CORRELATION, Strength
from .._fit.kinds.kind import Kind
from .._fit.methods.table import kind_for
from .._fit.methods.titles import method_title
from .._fit.result import Fit
from ..io._export import is_directed, is_of_spins, strongest_first
from ..units._base import are_categories
from .console import say, show_table

_MAX_COLUMNS, _MAX_PAIRS = 30, 10
_PENALTIES = {"pseudocount": "pseudocount", "l2": "L2 penalty", "l1": "L1 penalty"}
Cells = list[list[str]]  # a table, with its header first


def kind_of_model(found: Fit) -> Kind:
    """Return the kind of data that the model was fitted to: binary, categorical or ordinal."""
    if is_of_spins(found.model):
        return kind_for(False, False)
    categorical = are_categories(found.model.units)
    return kind_for(categorical, not categorical)


def fit_record(found: Fit, rows: int, n_missing: int) -> dict[str, Any]:
    """Return the entries of `--json` that describe the fitted model."""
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
    """Return the entries of `--json` for a fitted model and its diagnostics."""
    record = fit_record(done.fit, done.rows, done.n_missing) | done.figures
    if done.intervals:
        record["intervals"] = {k: x for k, x in vars(done.intervals).items() if "draws" not in k}
    if done.strength:
        record["centrality"] = vars(done.strength)
    return record | {"warnings": done.warnings}


def show_fit(done: Analysis) -> None:
    """Print the method, the results of the checks, the columns and the strongest pairs."""
    found, rows, figures, intervals = done.fit, done.rows, done.figures, done.intervals
    n, kind = len(found.names), kind_of_model(found).name
    size = f"{rows:,} {'transitions' if is_directed(found.model) else 'rows'}"
    show_method(found, f"{size}, {n:,} {'spins' if kind == 'binary' else f'{kind} columns'}")
    if figures.get("block_length", 1) > 1:
        print(
            "To allow for correlations between consecutive rows, any cross-validation or "
            "resampling keeps them in blocks of {block_length:,}. The effective sample size for "
            "the means is about {effective_rows:,.0f} rows.".format(**figures)
        )
    if "held_out" in figures:
        print()
        per = "transition" if is_directed(found.model) else "row"
        if figures.get("log_likelihood") is not None:
            error = f" ± {x:.2g}" if (x := figures["log_likelihood_error"]) else ""
            print(f"Training log-likelihood: {figures['log_likelihood']:.5f}{error} nats per {per}")
        show_held_out(figures["measure"], figures["held_out"], figures["held_out_independent"], per)
    if "correlations" in figures:
        print(in_words(figures["correlations"]))
    if "moments_by" in figures:
        moments = "equal-time moments" if is_directed(found.model) else "moments"
        print(
            "RMS difference between the model's {} (found by {moments_by}) and the data's:\n"
            "  means {means_error:.2g} (sampling noise alone would give {means_noise:.2g})\n"
            "  covariances {covariance_error:.2g} (sampling noise alone would give "
            "{covariance_noise:.2g})".format(moments, **figures)
        )
        whose = " of the penalised model" if figures["is_penalised"] else ""
        line = "Entropy{}: {entropy:.4g} nats; multi-information: {multi_information:.4g} nats"
        if whose and figures["multi_information_bound"] is not None:
            line += (
                " (with no penalty the multi-information would be at least "
                "{multi_information_bound:.4g})"
            )
        print(line.format(whose, **figures))
    columns, pairs = _state_tables(found) if kind == "categorical" else _tables(found, intervals)
    if done.strength:
        columns = _with_centrality(columns, done.strength)
    print()
    show_table(columns[0], columns[1:])
    if n > _MAX_COLUMNS:
        print(f"{n - _MAX_COLUMNS:,} more columns are not shown. --json lists them all.")
    if "Strength" in columns[0]:
        which = "incoming couplings" if is_directed(found.model) else "couplings"
        print(f"The strength of a column is the sum of the absolute values of its {which}.")
    if done.strength:
        print(
            f"\nStability of centrality (CS coefficient): {done.strength.stability:.2f} for "
            f"strength, {done.strength.influence_stability:.2f} for expected influence.\n"
            "This is the largest fraction of the rows that can be dropped while, in 95% of the\n"
            f"subsets, the centralities correlate above {CORRELATION} with those of all rows."
        )
    if pairs[1:]:
        print(f"\nStrongest {'edges' if is_directed(found.model) else 'pairs'}")
        show_table(pairs[0], pairs[1:])


def _with_centrality(columns: Cells, found: Strength) -> Cells:
    """Add the strength and the expected influence to the table, unless it already has them."""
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
        columns = [["Spin", "Coded as -1", "Coded as +1", "Field", *extra]]
        columns += [[names[i], *found.coding[i], *cells("fields", i)] for i in shown]
    else:
        columns = [["Column", "Strength"], *([names[i], f"{strengths[i]:.4f}"] for i in shown)]
    directed = is_directed(found.model)
    pairs = [[*(("From", "To") if directed else ("Between", "And")), "Coupling", *extra]]
    for i, j in strongest_first(found.model)[0][:_MAX_PAIRS]:
        pairs.append([names[i], names[j], *cells("couplings", *((j, i) if directed else (i, j)))])
    return columns, pairs


def _state_tables(found: Fit) -> tuple[Cells, Cells]:
    names, coding, couplings = found.names, found.coding, np.asarray(found.model.couplings)
    columns = [[x, listed(list(y), 8)] for x, y in zip(names[:_MAX_COLUMNS], coding, strict=False)]
    pairs = [["Between", "And", "Strength", "Most favoured levels (coupling)"]]
    for (i, j), strength in zip(
        *(x[:_MAX_PAIRS] for x in strongest_first(found.model)), strict=True
    ):
        block = couplings[i, :, j]
        a, b = np.unravel_index(block.argmax(), block.shape)
        favoured = f"{coding[i][a]} with {coding[j][b]} ({block[a, b]:+.3f})"
        pairs.append([names[i], names[j], f"{strength:.4f}", favoured])
    return [["Column", "Levels"], *columns], pairs


def show_method(found: Fit, size: str) -> None:
    """Print the size of the data, the fitting method, and why that method was chosen."""
    penalties = {title: float(getattr(found, name)) for name, title in _PENALTIES.items()}
    settings = " and ".join(f"{title} {value:.3g}" for title, value in penalties.items() if value)
    print(f"{size}. Method: {method_title(found.method)}{settings and f', with {settings}'}.")
    if found.reason:
        print(f"Why: {found.reason}.")


def show_held_out(
    measure: str, held_out: float, held_out_independent: float, per: str = "row"
) -> None:
    """Print the held-out score, beside that of a model with no couplings."""
    score = f"{held_out:.5f} nats per {per}" if math.isfinite(held_out) else "not available"
    print(f"Held-out {measure}: {score} (with no couplings: {held_out_independent:.5f})")


def conclude(found: Fit, warnings: Sequence[str], where: str = "") -> None:
    """Print the warnings, and exit with status 1 if the fit did not converge.

    `where` follows the word "Warning", to name a group of rows.
    """
    for warning in warnings:
        say(f"Warning{where}: {warning}")
    if not found.converged:
        say("Error: The fit did not converge, so no file was written for it.")
        raise typer.Exit(1)
