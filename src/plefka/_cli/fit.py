"""plefka fit"""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from .. import io
from .._fit.assess import Report, assess, data_warnings
from .._fit.bootstrap import Intervals, bootstrap
from .._fit.choose import needed_l2
from .._fit.fit import fit
from .._fit.inputs import as_inputs
from .._fit.methods import METHODS, check_method
from .._fit.result import Fit
from ..io._export import strongest_first
from ..io._files import naming, write_atomically
from .console import AsJson, Seed, check_outputs, progress, say, show_table, to_json

_FLOAT64_CELLS = 2_000_000  # larger tables are fitted in float32, at twice the speed
_PICTURES = ("png", "pdf", "svg")


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def command(
    file: Annotated[
        Path, typer.Argument(help="A table: CSV or other text, xlsx, npy, npz or mat.")
    ],
    method: Annotated[str, _option("Fit", f"auto (the default), {', '.join(METHODS)}.")] = "auto",
    pseudocount: Annotated[float | None, _option("Fit", "Share of uniform rows to mix in.")] = None,
    l2: Annotated[float | None, _option("Fit", "L2 penalty on the couplings.")] = None,
    l1: Annotated[str | None, _option("Fit", "L1 penalty, or ebic to select it.")] = None,
    columns: Annotated[list[str] | None, _option("Input", "Keep: names, numbers or 3-7.")] = None,
    exclude: Annotated[list[str] | None, _option("Input", "Columns to leave out.")] = None,
    transpose: Annotated[bool, _option("Input", "The spins are rows.", "--transpose")] = False,
    variable: Annotated[str | None, _option("Input", "The variable or sheet to read.")] = None,
    threshold: Annotated[float | None, _option("Input", "Values above it become +1.")] = None,
    bin_width: Annotated[float | None, _option("Input", "Bin rows of unit and spike time.")] = None,
    missing: Annotated[list[str] | None, _option("Input", "A value that means missing.")] = None,
    header: Annotated[bool | None, _option("Input", "Whether row 1 holds names.")] = None,
    encoding: Annotated[str | None, _option("Input", "Of a text file, such as cp1251.")] = None,
    out: Annotated[Path | None, _option("Output", "Save the model here.")] = None,
    edges: Annotated[Path | None, _option("Output", "Write the couplings as CSV.")] = None,
    plot: Annotated[Path | None, _option("Output", "Draw the fit: png, pdf or svg.")] = None,
    resamples: Annotated[
        int | None, _option("Output", "Resamples, for 95% intervals.", "--bootstrap", min=2)
    ] = None,
    check: Annotated[bool, _option("Output", "--no-check skips the held-out score.")] = True,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fit an Ising model to a binary table, and report how far to trust it."""
    check_method(method)
    check_outputs(file, out, edges, plot)
    if plot is not None and (plot.suffix[1:].lower() or "png") not in _PICTURES:
        raise ValueError(f"Cannot draw {plot}. End the name in .png, .pdf or .svg.")
    table = io.read_table(
        file,
        columns=columns,
        exclude=exclude or (),
        transpose=transpose,
        variable=variable,
        threshold=threshold,
        bin_width=bin_width,
        missing=missing or (),
        header=header,
        encoding=encoding,
    )
    for note in table.notes:
        say(f"Note: {note}")
    precise = table.spins.size <= _FLOAT64_CELLS and method != "monte-carlo"
    with jax.enable_x64(precise), naming(file), progress() as announce, warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Two values are never|The .* did not converge"
        )  # see below
        key = jax.random.key(seed)
        announce("fitting")
        bare = method == "pseudolikelihood" and (pseudocount, l2, l1) == (None, None, None)
        if bare and (l2 := needed_l2(as_inputs(table))):
            say(
                "Note: Some values are never seen together, so no finite fit is best, and on a "
                f"table this large the search is very long. Using --l2 {l2:.2g}; --l2 0 insists."
            )
        found = fit(table, method, key=key, pseudocount=pseudocount, l2=l2, l1=_number_or_word(l1))
        if out is not None and found.converged:
            io.save(out, found)
        announce("checking the fit")
        report = assess(found, table, key=key) if check or plot else None
        cautions = report.warnings if report else tuple(data_warnings(found, as_inputs(table)))
        announce("resampling")
        intervals = bootstrap(found, table, key=key, n_resamples=resamples) if resamples else None
    if intervals and intervals.n_failed:
        cautions += (f"{intervals.n_failed} resamples did not converge. Add --l2.",)
    if as_json:
        print(to_json(_record(found, table, report, intervals) | {"warnings": cautions}))
    else:
        _show(found, table, report, intervals)
    for caution in cautions:
        say(f"Warning: {caution}")
    if not found.converged:
        say("Error: the fit did not converge, so no file was written.")
        raise typer.Exit(1)
    if edges is not None:
        io.write_edges(edges, found, intervals=intervals)
    if plot is not None and report is not None:
        from ..plot._canvas import render
        from ..plot._fit import overview

        write_atomically(plot, render(overview(found, report), plot.suffix[1:].lower() or "png"))


def _number_or_word(text: str | None) -> Any:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _record(
    found: Fit, table: io.Table, report: Report | None, intervals: Intervals | None
) -> dict:
    settings = ("method", "reason", "pseudocount", "l2", "l1", "converged", "rootless", "notes")
    record = {
        "names": found.names,
        "coding": found.coding,
        "fields": found.model.fields,
        "couplings": found.model.couplings,
        "n_samples": len(table.spins),
        "n_missing": table.n_missing,
        **{name: getattr(found, name) for name in settings},
    }
    if report is not None:
        record |= {f.name: getattr(report, f.name) for f in dataclasses.fields(report) if f.repr}
    return record | ({} if intervals is None else {"intervals": intervals})


def _show(found: Fit, table: io.Table, report: Report | None, intervals: Intervals | None) -> None:
    penalties = {name: float(getattr(found, name)) for name in ("pseudocount", "l2", "l1")}
    settings = "".join(f", {name} {value:.3g}" for name, value in penalties.items() if value)
    print(
        f"{len(table.spins):,} rows, {len(found.names):,} spins. Method: {found.method}{settings}."
    )
    if found.reason:
        print(f"Why: {found.reason}.")
    if report is not None:
        print()
        if report.log_likelihood is not None:
            print(f"Mean log-likelihood: {report.log_likelihood:.5f} nats a row")
        held = "not available" if np.isnan(report.held_out) else f"{report.held_out:.5f}"
        print(
            f"Held-out {report.measure}: {held} (no couplings: {report.held_out_independent:.5f})"
        )
        print(
            f"RMS error by {report.moments_by} (sampling error): means {report.means_error:.2g} "
            f"({report.means_noise:.2g}), covariances {report.covariance_error:.2g} "
            f"({report.covariance_noise:.2g})"
        )

    def cells(values: np.ndarray, ends: np.ndarray | None, *index: int) -> list[str]:
        span = [] if ends is None else [f"{ends[0][index]:+.3f} to {ends[1][index]:+.3f}"]
        return [f"{values[index]:+.4f}", *span]

    couplings, fields, names = (
        np.asarray(found.model.couplings),
        np.asarray(found.model.fields),
        found.names,
    )
    extra = ["95% interval"] if intervals else []
    rows = [
        [names[i], *found.coding[i], *cells(fields, intervals.fields if intervals else None, i)]
        for i in range(min(len(names), 30))
    ]
    print()
    show_table(["Spin", "-1 is", "+1 is", "Field", *extra], rows)
    if len(names) > len(rows):
        print(f"and {len(names) - len(rows):,} more; --json lists them all")
    rows = [
        [names[i], names[j], *cells(couplings, intervals.couplings if intervals else None, i, j)]
        for i, j in strongest_first(found.model)[0][:10]
    ]
    if rows:
        print()
        show_table(["Strongest pairs", "", "Coupling", *extra], rows)
