"""`plefka fit` without hidden units: fit the model, check it, print a report and write files."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import io
from .._fit.data.inputs import as_inputs
from .._fit.data.trials import as_transitions
from .._fit.diagnostics.analysis import Analysis
from .._fit.diagnostics.assess import Report, assess
from .._fit.diagnostics.bootstrap import bootstrap
from .._fit.diagnostics.correlations import compare_correlations, correlation_warnings, figures_of
from .._fit.diagnostics.generated import UNLIKE, is_unlike
from .._fit.diagnostics.networks import node_strength, stability_warnings
from .._fit.diagnostics.refit import in_default_precision, options_of, with_memory_of
from .._fit.diagnostics.warnings import fit_warnings, regularising_flags, score_warnings
from .._fit.fit import check_refit, fit
from .._fit.kinds.binary import needed_l2
from .._fit.methods.table import check_method, kind_for
from .._fit.result import Fit, with_warnings
from .._fit.selection.held_out import held_out_scores
from ..io._export import is_directed
from ..io._files import naming
from .console import labelled, progress, say, to_json
from .fit_report import analysis_record, conclude, show_fit
from .picture import write_pages

# A table with more cells than this is fitted in float32, which is twice as fast. A categorical or
# ordinal cell counts once for each level.
FLOAT64_CELLS = 2_000_000
AnyTable = io.Table | io.CategoricalTable


class Request(NamedTuple):
    """The options of `plefka fit`, except those for reading the table."""

    file: Path
    method: str
    settings: dict[str, Any]  # arguments of `fit`; pseudocount, l2 and l1 are None if not given
    seed: int
    out: Path | None
    edges: Path | None
    plot: Path | None
    resamples: int | None
    check: bool
    as_json: bool
    matrix: Path | None
    coding: str
    stability: bool


def check_request(request: Request, categorical: bool) -> None:
    """Raise an error if an option does not apply to this kind of data, before the table is read."""
    settings, ordinal = request.settings, "ordinal" in request.settings
    if categorical and ordinal:
        raise ValueError("--categorical cannot be combined with --ordinal. Leave one of them out.")
    check_method(kind := kind_for(categorical, ordinal, request.method), request.method, settings)
    check_refit("refit" in settings, kind, request.method, settings["l1"])
    if request.coding != "spin" and (request.coding != "binary" or categorical or ordinal):
        raise ValueError(
            f"--coding is {request.coding!r}. Choose 'spin', or 'binary' if the data is binary."
        )
    if categorical and (request.plot is not None or request.resamples is not None):
        raise ValueError(
            "--plot and --bootstrap need binary or ordinal data, so they cannot be combined with "
            "--categorical. Use --edges to write the strength of each pair, or make the data "
            "binary with --threshold."
        )
    if categorical and request.stability:
        raise ValueError(
            "--stability needs binary or ordinal data. Replace --categorical by --ordinal, or "
            "make the data binary with --threshold."
        )


def run(table: AnyTable, request: Request, weights: np.ndarray | None) -> None:
    """Fit a model without hidden units, print the report, and write the requested files."""
    with working_on(table, request) as announce:
        done = analyse(table, request, weights, announce)
    if done.fit.converged:
        if request.edges is not None:
            io.write_edges(request.edges, done.fit, intervals=done.intervals)
        if request.matrix is not None:
            io.write_matrix(request.matrix, done.fit, coding=request.coding)
    try:
        if request.as_json:
            print(to_json(analysis_record(done)))
        else:
            show_fit(done)
    finally:  # write the figures even if printing fails on a closed pipe, as after `| head`
        if done.fit.converged and request.plot is not None:
            from ..plot._report import pages_of

            write_pages(request.plot, lambda: pages_of(done))
    conclude(done.fit, [x for x in done.warnings if not is_unlike(x)])


@contextlib.contextmanager
def working_on(table: AnyTable, request: Request) -> Iterator[Callable[[str], None]]:
    """Set the precision for this table, and yield a function that announces each stage."""
    if isinstance(table, io.Table):
        cells = table.spins.size
    else:
        cells = table.states.size * max(map(len, table.coding))
    precise = cells <= FLOAT64_CELLS and request.method not in ("monte-carlo", "k-pairwise")
    with (
        jax.enable_x64(precise),
        naming(request.file),
        warnings.catch_warnings(),
        progress() as announce,
    ):
        # The report prints these warnings itself, so they would otherwise appear twice.
        warnings.filterwarnings(
            "ignore",
            "Two values (are )?never|elasso uses|The .* did not converge|"
            f"The equations of|{UNLIKE}",
        )
        yield announce


def analyse(
    table: AnyTable,
    request: Request,
    weights: np.ndarray | None,
    announce: Callable[[str], None],
    where: str = "",
) -> Analysis:
    """Fit the table, save the model, and run the requested checks and refits.

    A warning that the model's samples differ from the data is printed at once, before any slow
    refits. `where` names the group in messages.
    """
    rows = len(table.spins if isinstance(table, io.Table) else table.states)
    key, intervals, strength = jax.random.key(request.seed), None, None
    announce("fitting the model")
    found = fit(
        table, request.method, key=key, weights=weights, **_settings(table, request, weights)
    )
    if is_directed(found.model):
        rows = int(found.n_samples)  # type: ignore[arg-type]
        for note in found.notes[len(table.notes) :]:
            say(f"Note: {note}")
    elif table.n_missing and request.method != "elasso":  # eLasso warns that it leaves them out.
        say(f"Note: The rows with missing values{where} were kept in the fit.")
    if request.out is not None and found.converged:
        io.save(request.out, found)
    announce("checking the fit")
    # The check fits the model again without the held-out rows, so the count of steps restarts.
    with labelled("refit for the held-out check", announce):
        report, figures, messages = _check(found, table, request, key, weights)
    for warning in filter(is_unlike, messages):
        say(f"Warning{where}: {warning}")
    if request.check:
        found = with_warnings(found, messages)
        if request.out is not None and found.converged:
            io.save(request.out, found)
    with precision_of_refits(found.method):
        start = in_default_precision(found)
        if count := request.resamples:
            announce("refitting the bootstrap resamples")
            intervals = bootstrap(start, table, key=key, n_resamples=count, weights=weights)
            if intervals.n_failed:
                kind = kind_for(False, "ordinal" in request.settings, found.method)
                flags = regularising_flags(kind, found.method)
                messages.append(
                    f"The fits of {intervals.n_failed:,} of the {count:,} bootstrap resamples did "
                    f"not converge. Add {flags}."
                )
        if request.stability:
            announce("refitting subsets of the rows, for --stability")
            strength = node_strength(start, table, key=key, weights=weights)
            messages += stability_warnings(strength)
    return Analysis(found, rows, table.n_missing, figures, messages, report, intervals, strength)


def precision_of_refits(method: str) -> contextlib.AbstractContextManager:
    """Return a context in which the refits of a regression method run in float32.

    This is far faster, and the rounding error is far below the sampling error.
    """
    regresses = method in ("elasso", "pseudolikelihood")
    return jax.enable_x64(False) if regresses else contextlib.nullcontext()


def _settings(table: Any, request: Request, weights: np.ndarray | None) -> dict[str, Any]:
    given = any(x is not None for k, x in request.settings.items() if k != "block_length")
    bare = request.method == "pseudolikelihood" and isinstance(table, io.Table) and not given
    if bare and (l2 := needed_l2(as_inputs(table, weights))):
        say(
            f"Note: Using --l2 {l2:.2g}, because some values never occur together. Without a "
            "penalty their couplings would grow without limit, which takes very long on a table "
            "this large. Pass --l2 0 to fit without a penalty anyway."
        )
        return request.settings | {"l2": l2}
    return request.settings


def _check(
    found: Fit, table: Any, request: Request, key: Any, weights: np.ndarray | None
) -> tuple[Report | None, dict[str, Any], list[str]]:
    """Check the fit, and return the full report, the numbers to print, and the warnings.

    The report is None unless the data is binary and `--check` or `--plot` needs it.
    """
    ordinal = "ordinal" in request.settings
    categorical = isinstance(table, io.CategoricalTable) and not ordinal
    if isinstance(table, io.Table) and (request.check or request.plot):
        report = assess(found, table, key=key, weights=weights)
        figures = {f.name: getattr(report, f.name) for f in dataclasses.fields(report) if f.repr}
        return report, figures, list(report.warnings)
    if is_directed(found.model):
        inputs = as_transitions(table, weights)
    else:
        inputs = as_inputs(table, weights, categorical=categorical, ordinal=ordinal)
    inputs = with_memory_of(found, inputs, None)
    effective = inputs.weights.sum() / inputs.memory.time_of_means
    memory = {"block_length": inputs.memory.block_length, "effective_rows": effective}
    messages = fit_warnings(found, inputs, key if request.check else None)
    if not request.check:
        return None, memory, messages
    scores = held_out_scores(found.method, inputs, options_of(found, inputs, key), found.model)
    if categorical:
        samples = compare_correlations(found.model, inputs, key)
        scores["correlations"] = figures_of(samples)
        messages += correlation_warnings(samples, found.method)
    return None, scores | memory, messages + score_warnings(found, scores)
