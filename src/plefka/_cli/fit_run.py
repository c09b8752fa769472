"""plefka fit with no hidden units: fit, check, report and write the files."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax

from .. import io
from .._fit.data.inputs import as_inputs
from .._fit.data.trials import as_transitions
from .._fit.diagnostics.assess import Report, assess
from .._fit.diagnostics.bootstrap import Intervals, bootstrap
from .._fit.diagnostics.cautions import fit_warnings, score_warnings
from .._fit.diagnostics.correlations import compare_correlations, correlation_warnings, figures_of
from .._fit.diagnostics.generated import UNLIKE, is_unlike
from .._fit.diagnostics.refit import options_of, with_memory_of
from .._fit.fit import check_refit, fit
from .._fit.kinds.binary import needed_l2
from .._fit.methods.table import check_method, kind_for
from .._fit.result import Fit, with_warnings
from .._fit.selection.held_out import held_out_scores
from ..io._export import is_directed
from ..io._files import naming
from .console import progress, say, to_json
from .fit_report import conclude, fit_record, show_fit
from .picture import write_picture

FLOAT64_CELLS = 2_000_000  # or indicators; more are fitted in float32, at twice the speed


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


def run(table: io.Table | io.CategoricalTable, request: Request) -> None:
    """Fit a model with no hidden units, report on it, and write the files that were asked for."""
    if isinstance(table, io.Table):
        rows, cells = len(table.spins), table.spins.size
    else:
        rows, cells = len(table.states), table.states.size * max(map(len, table.coding))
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
        key, intervals = jax.random.key(request.seed), None
        announce("fitting")
        found = fit(table, request.method, key=key, **_settings(table, request))
        if is_directed(found.model):
            rows = int(found.n_samples)  # type: ignore[arg-type]
            for note in found.notes[len(table.notes) :]:
                say(f"Note: {note}")
        if request.out is not None and found.converged:
            io.save(request.out, found)
        announce("checking the fit")
        report, figures, cautions = _check(found, table, request, key)
        for caution in filter(is_unlike, cautions):
            say(f"Warning: {caution}")
        if request.check:
            found = with_warnings(found, cautions)
            if request.out is not None and found.converged:
                io.save(request.out, found)
        if request.resamples:
            announce("resampling")
            intervals = bootstrap(found, table, key=key, n_resamples=request.resamples)
    if intervals and intervals.n_failed:
        cautions.append(f"{intervals.n_failed} resamples did not converge. Add --l2.")
    if found.converged:
        write_files(found, request, intervals, report)
    if request.as_json:
        record = fit_record(found, rows, table.n_missing) | figures
        if intervals:
            record["intervals"] = {k: x for k, x in vars(intervals).items() if "draws" not in k}
        print(to_json(record | {"warnings": cautions}))
    else:
        show_fit(found, rows, figures, intervals)
    conclude(found, [x for x in cautions if not is_unlike(x)])


def write_files(
    found: Fit, request: Request, intervals: Intervals | None, report: Report | None
) -> None:
    """Those that were asked for, but the model."""
    if request.edges is not None:
        io.write_edges(request.edges, found, intervals=intervals)
    if request.matrix is not None:
        io.write_matrix(request.matrix, found, coding=request.coding)
    if request.plot is not None:
        from ..plot._fit import overview

        write_picture(request.plot, overview(found, report))


def _settings(table: Any, request: Request) -> dict[str, Any]:
    given = any(x is not None for k, x in request.settings.items() if k != "block_length")
    bare = request.method == "pseudolikelihood" and isinstance(table, io.Table) and not given
    if bare and (l2 := needed_l2(as_inputs(table))):
        say(
            "Note: Some values are never seen together, so no finite fit is best, and on a "
            f"table this large the search is very long. Using --l2 {l2:.2g}; --l2 0 insists."
        )
        return request.settings | {"l2": l2}
    return request.settings


def _check(
    found: Fit, table: Any, request: Request, key: Any
) -> tuple[Report | None, dict[str, Any], list[str]]:
    """The full report, which only spins have; the figures to print; and the warnings."""
    ordinal = "ordinal" in request.settings
    categorical = isinstance(table, io.CategoricalTable) and not ordinal
    if isinstance(table, io.Table) and (request.check or request.plot):
        report = assess(found, table, key=key)
        figures = {f.name: getattr(report, f.name) for f in dataclasses.fields(report) if f.repr}
        return report, figures, list(report.warnings)
    if is_directed(found.model):
        inputs = as_transitions(table)
    else:
        inputs = as_inputs(table, categorical=categorical, ordinal=ordinal)
    inputs = with_memory_of(found, inputs, None)
    effective = inputs.weights.sum() / inputs.memory.time_of_means
    memory = {"block_length": inputs.memory.block_length, "effective_rows": effective}
    cautions = fit_warnings(found, inputs, key if request.check else None)
    if not request.check:
        return None, memory, cautions
    scores = held_out_scores(found.method, inputs, options_of(found, inputs, key))
    if categorical:
        samples = compare_correlations(found.model, inputs, key)
        scores["correlations"] = figures_of(samples)
        cautions += correlation_warnings(samples, found.method)
    return None, scores | memory, cautions + score_warnings(found, scores)
