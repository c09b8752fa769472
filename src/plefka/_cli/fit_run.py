"""plefka fit with no hidden units: fit, check, report and write the files."""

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
from .console import progress, say, to_json
from .fit_report import analysis_record, conclude, show_fit
from .picture import write_pages

FLOAT64_CELLS = 2_000_000  # or indicators; more are fitted in float32, at twice the speed
AnyTable = io.Table | io.CategoricalTable


class Request(NamedTuple):
    """The options that are not about reading the table."""

    file: Path
    method: str
    settings: dict[str, Any]  # of `fit`; pseudocount, l2 and l1 are None where not given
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
    """Refuse, before the table is read, what its kind of data does not offer."""
    settings, ordinal = request.settings, "ordinal" in request.settings
    if categorical and ordinal:
        raise ValueError("The columns are either --categorical or --ordinal. Leave one out.")
    check_method(kind := kind_for(categorical, ordinal, request.method), request.method, settings)
    check_refit("refit" in settings, kind, request.method, settings["l1"])
    if request.coding != "spin" and (request.coding != "binary" or categorical or ordinal):
        raise ValueError(f"--coding is {request.coding!r}. Choose spin, or for binary data binary.")
    if categorical and (request.plot is not None or request.resamples is not None):
        raise ValueError(
            "--plot and --bootstrap are for binary or ordinal data. With --categorical, "
            "--edges writes each pair's strength; or make the data binary with --threshold."
        )
    if categorical and request.stability:
        raise ValueError("--stability is for binary or ordinal data. Use --ordinal or --threshold.")


def run(table: AnyTable, request: Request, weights: np.ndarray | None) -> None:
    """Fit a model with no hidden units, report on it, and write the files that were asked for."""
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
    finally:  # a closed pipe, as after `| head`, must not cost the figures
        if done.fit.converged and request.plot is not None:
            from ..plot._report import pages_of

            write_pages(request.plot, lambda: pages_of(done))
    conclude(done.fit, [x for x in done.warnings if not is_unlike(x)])


@contextlib.contextmanager
def working_on(table: AnyTable, request: Request) -> Iterator[Callable[[str], None]]:
    """Set the precision for this table, and give a function that announces each stage."""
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
        # The report repeats these.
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
    """Fit the table, save the model, and make the checks and refits that were asked for.

    `where` names the group in a warning that cannot wait for the report.
    """
    rows = len(table.spins if isinstance(table, io.Table) else table.states)
    key, intervals, strength = jax.random.key(request.seed), None, None
    announce("fitting")
    found = fit(
        table, request.method, key=key, weights=weights, **_settings(table, request, weights)
    )
    if is_directed(found.model):
        rows = int(found.n_samples)  # type: ignore[arg-type]
        for note in found.notes[len(table.notes) :]:
            say(f"Note: {note}")
    if request.out is not None and found.converged:
        io.save(request.out, found)
    announce("checking the fit")
    report, figures, messages = _check(found, table, request, key, weights)
    for warning in filter(is_unlike, messages):
        say(f"Warning: {where}{warning}")
    if request.check:
        found = with_warnings(found, messages)
        if request.out is not None and found.converged:
            io.save(request.out, found)
    with precision_of_refits(found.method):
        start = in_default_precision(found)
        if count := request.resamples:
            announce("resampling")
            intervals = bootstrap(start, table, key=key, n_resamples=count, weights=weights)
            if intervals.n_failed:
                kind = kind_for(False, "ordinal" in request.settings, found.method)
                flags = regularising_flags(kind, found.method)
                messages.append(f"{intervals.n_failed} resamples did not converge. Add {flags}.")
        if request.stability:
            announce("dropping rows")
            strength = node_strength(start, table, key=key, weights=weights)
            messages += stability_warnings(strength)
    return Analysis(found, rows, table.n_missing, figures, messages, report, intervals, strength)


def precision_of_refits(method: str) -> contextlib.AbstractContextManager:
    """Refit regressions in float32: that is far faster, and rounds far less than the rows vary."""
    regresses = method in ("elasso", "pseudolikelihood")
    return jax.enable_x64(False) if regresses else contextlib.nullcontext()


def _settings(table: Any, request: Request, weights: np.ndarray | None) -> dict[str, Any]:
    given = any(x is not None for k, x in request.settings.items() if k != "block_length")
    bare = request.method == "pseudolikelihood" and isinstance(table, io.Table) and not given
    if bare and (l2 := needed_l2(as_inputs(table, weights))):
        say(
            "Note: Some values are never seen together, so no finite fit is best, and on a "
            f"table this large the search is very long. Using --l2 {l2:.2g}; --l2 0 insists."
        )
        return request.settings | {"l2": l2}
    return request.settings


def _check(
    found: Fit, table: Any, request: Request, key: Any, weights: np.ndarray | None
) -> tuple[Report | None, dict[str, Any], list[str]]:
    """The full report, which only spins have; the figures to print; and the warnings."""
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
