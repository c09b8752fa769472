"""plefka fit, for binary tables."""

import dataclasses

import jax
import numpy as np

from .. import io
from .._fit.assess import Report, assess, data_warnings
from .._fit.bootstrap import Intervals, bootstrap
from .._fit.choose import needed_l2
from .._fit.fit import fit
from .._fit.inputs import as_inputs
from .._fit.result import Fit
from ..io._export import strongest_first
from .console import say, show_table, to_json
from .fit_request import Request, conclude, fit_record, fitting, show_held_out, show_method
from .picture import write_picture

_FLOAT64_CELLS = 2_000_000  # larger tables are fitted in float32, at twice the speed


def run(table: io.Table, request: Request) -> None:
    """Fit an Ising model, report on it, and write the files that were asked for."""
    method, settings, resamples = request.method, dict(request.settings), request.resamples
    precise = table.spins.size <= _FLOAT64_CELLS and method != "monte-carlo"
    with fitting(request, precise) as announce:
        key = jax.random.key(request.seed)
        announce("fitting")
        bare = method == "pseudolikelihood" and all(x is None for x in settings.values())
        if bare and (l2 := needed_l2(as_inputs(table))):
            settings["l2"] = l2
            say(
                "Note: Some values are never seen together, so no finite fit is best, and on a "
                f"table this large the search is very long. Using --l2 {l2:.2g}; --l2 0 insists."
            )
        found = fit(table, method, key=key, **settings)
        if request.out is not None and found.converged:
            io.save(request.out, found)
        announce("checking the fit")
        report = assess(found, table, key=key) if request.check or request.plot else None
        cautions = report.warnings if report else tuple(data_warnings(found, as_inputs(table)))
        announce("resampling")
        intervals = bootstrap(found, table, key=key, n_resamples=resamples) if resamples else None
    if intervals and intervals.n_failed:
        cautions += (f"{intervals.n_failed} resamples did not converge. Add --l2.",)
    if request.as_json:
        print(to_json(_record(found, table, report, intervals) | {"warnings": cautions}))
    else:
        _show(found, table, report, intervals)
    conclude(found, cautions)
    if request.edges is not None:
        io.write_edges(request.edges, found, intervals=intervals)
    if request.plot is not None and report is not None:
        from ..plot._fit import overview

        write_picture(request.plot, overview(found, report))


def _record(
    found: Fit, table: io.Table, report: Report | None, intervals: Intervals | None
) -> dict:
    record = fit_record(found, len(table.spins), table.n_missing)
    if report is not None:
        record |= {f.name: getattr(report, f.name) for f in dataclasses.fields(report) if f.repr}
    return record | ({} if intervals is None else {"intervals": intervals})


def _show(found: Fit, table: io.Table, report: Report | None, intervals: Intervals | None) -> None:
    show_method(found, f"{len(table.spins):,} rows, {len(found.names):,} spins")
    if report is not None:
        print()
        if report.log_likelihood is not None:
            print(f"Mean log-likelihood: {report.log_likelihood:.5f} nats a row")
        show_held_out(report.measure, report.held_out, report.held_out_independent)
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
