"""`plefka fit --group`: fit a network to each of two groups, and test their differences."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import io
from .._data.cells import spelled
from .._data.scales import on_one_scale
from .._data.table import listed
from .._fit.diagnostics.analysis import Analysis
from .._fit.diagnostics.generated import is_unlike
from .._fit.diagnostics.networks import Comparison, compare
from .._fit.diagnostics.warnings import cross_validation_remedy
from .._fit.fit import fit
from ..io._export import all_pairs, write_pairs
from ..io._files import naming
from .console import labelled, say, show_table, to_json
from .fit_report import analysis_record, conclude, show_fit
from .fit_run import AnyTable, Request, analyse, precision_of_refits, working_on
from .picture import write_pages

_FEWEST_ROWS, _MAX_PAIRS = 5, 10


def numbered(path: Path | None, number: int) -> Path | None:
    """Return the file name for one group, such as model-1.safetensors for model.safetensors."""
    return path and path.parent / f"{path.stem}-{number}{path.suffix}"


def checked_request(request: Request, is_other_kind: bool, is_weighted: bool) -> Request:
    """Reject options that a comparison does not support, and choose one method for both groups."""
    settings = request.settings
    if is_other_kind:
        raise ValueError(
            "--group compares binary or ordinal networks. Leave out --categorical or --kinetic."
        )
    if is_weighted or "refit" in settings:
        flag = "--weights" if is_weighted else "--refit"
        raise ValueError(
            f"The permutation tests of --group do not support {flag}. Leave out either --group or "
            f"{flag}."
        )
    if request.method != "auto":
        return request
    is_penalised = settings["l1"] is not None or settings["l2"] is not None
    regresses = is_penalised or "ordinal" in settings
    method = "pseudolikelihood" if regresses else "elasso"
    say(
        f"Note: Using --method {method}. With --group, one method must fit both groups and every "
        "permutation, so it is not chosen by cross-validation."
    )
    return request._replace(method=method)


def run(table: AnyTable, column: str, request: Request, permutations: int) -> None:
    """Fit and compare the two groups, print the report, and write the requested files."""
    name = table._aside_names[column]
    subject = f"column {name}" if name.isdecimal() else name
    with naming(request.file):
        if isinstance(table, io.CategoricalTable):
            table = on_one_scale(table)[0]  # so that both groups have all the levels
        members = _members(table.aside[column], name)
        tables = {f"{subject} = {label}": _rows(table, rows) for label, rows in members.items()}
        for title, group in tables.items():
            _check_answered(group, title)
    groups: dict[str, Analysis] = {}
    with working_on(table, request) as announce:
        request = _with_shared_settings(table, np.any([*members.values()], axis=0), request)
        for number, (title, group) in enumerate(tables.items(), 1):
            with (
                naming(f"Group {number} ({title})"),
                labelled(f"group {number}", announce) as in_group,
            ):
                group_request = request._replace(out=numbered(request.out, number))
                done = analyse(group, group_request, None, in_group, _for_group(number, title))
                groups[title] = _without_auto(done)
        for number, (title, done) in enumerate(groups.items(), 1):
            if not done.fit.converged:
                conclude(done.fit, done.warnings, _for_group(number, title))
        announce("running the permutation tests")
        options = {name: x for name, x in request.settings.items() if x is not None}
        options |= {"key": jax.random.key(request.seed), "n_permutations": permutations}
        # The report prints these warnings itself, so they would otherwise appear twice.
        warnings.filterwarnings("ignore", "(Both|The .* group's) network")
        first, second = tables.values()
        with precision_of_refits(request.method):
            found = compare(first, second, request.method, **options)
    _write_tables(groups, found, request, [f"{column} = {label}" for label in members])
    try:
        if request.as_json:
            each = zip(members, map(analysis_record, groups.values()), strict=True)
            records = [{"group": label} | record for label, record in each]
            print(to_json({"groups": records, "comparison": vars(found)}))
        else:
            _show(groups, found, permutations)
    finally:  # write the figures even if printing fails on a closed pipe, as after `| head`
        if request.plot is not None:
            from ..plot._report import pages_of_groups

            write_pages(request.plot, lambda: pages_of_groups(groups, found))
    for number, (title, done) in enumerate(groups.items(), 1):
        unsaid = [x for x in done.warnings if not is_unlike(x)]
        conclude(done.fit, unsaid, _for_group(number, title))
    for warning in found.warnings:
        say(f"Warning: {warning}")


def _for_group(number: int, title: str) -> str:
    return f" for group {number} ({title})"


def _without_auto(done: Analysis) -> Analysis:
    """Replace the advice to use `--method auto`, which does not cross-validate with `--group`."""
    auto = cross_validation_remedy(done.fit.method)
    remedy = "To shrink the couplings, use --method pseudolikelihood with a larger --l2."
    return done._replace(warnings=[x.replace(auto, remedy) for x in done.warnings])


def _members(cells: np.ndarray, column: str) -> dict[str, np.ndarray]:
    """Return a boolean mask of the rows in each group, keyed by the group's label."""
    known = np.array([x is not None and x == x for x in cells])
    members = {spelled(x): cells == x for x in sorted({*cells[known].tolist()})}
    if len(members) != 2:
        raise ValueError(
            f"--group compares two groups, but column {column!r} has {len(members):,}: "
            f"{listed([*map(repr, members)]) or 'it is empty'}. Name a column with exactly two "
            "values. Rows in which it is empty, or has a value given to --missing, are left out."
        )
    for label, rows in members.items():
        if rows.sum() < _FEWEST_ROWS:
            raise ValueError(
                f"Column {column!r} is {label!r} in only {rows.sum()} of the rows. A group needs "
                f"at least {_FEWEST_ROWS}, and far more for a reliable network."
            )
    if lost := np.count_nonzero(~known):
        say(f"Note: Left out {lost:,} of the rows, because their value of {column!r} is missing.")
    return members


def _rows(table: AnyTable, chosen: np.ndarray) -> AnyTable:
    if isinstance(table, io.Table):
        return io.Table(table.spins[chosen], table.names, table.coding)
    return dataclasses.replace(table, states=table.states[chosen], notes=(), aside={})


def _check_answered(table: AnyTable, title: str) -> None:
    """Raise an error if a group has no value in some column, whose edges would seem to differ."""
    is_answered = table.spins != 0 if isinstance(table, io.Table) else table.states >= 0
    if empty := [repr(table.names[k]) for k in np.flatnonzero(~is_answered.any(axis=0))]:
        raise ValueError(
            f"Where {title}, every value of {listed(empty)} is missing, so the groups cannot be "
            "compared. Leave out each such column with --exclude."
        )


def _with_shared_settings(table: AnyTable, kept: np.ndarray, request: Request) -> Request:
    """Return the request with the penalties that both groups and all permutations will use.

    The networks that are reported are then the ones that are tested. The penalties depend only on
    the pooled rows of both groups, which a permutation does not change.
    """
    settings = dict(request.settings)
    if isinstance(settings["l1"], str):
        key = jax.random.key(request.seed)
        settings["l1"] = float(fit(_rows(table, kept), request.method, key=key, **settings).l1)
        say(
            f"Note: Both groups are fitted with --l1 {settings['l1']:.3g}, which the extended BIC "
            "chose on their pooled rows."
        )
    # This pseudocount equals one uniformly random row. eLasso adds it by itself when needed.
    least = 1 / (int(kept.sum()) + 1)
    if request.method != "elasso" and 0 <= (settings["pseudocount"] or 0) < least:
        settings["pseudocount"] = least
    return request._replace(settings=settings)


def _by_difference(found: Comparison) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return all pairs with their couplings and p-values, sorted by decreasing difference."""
    pairs, (first, second) = all_pairs(len(found.names), False), found.couplings
    pairs = pairs[np.argsort(-np.abs(second - first)[tuple(pairs.T)], kind="stable")]
    columns = {"coupling_1": first, "coupling_2": second, "difference": second - first}
    return pairs, {k: x[tuple(pairs.T)] for k, x in (columns | {"p": found.p_edges}).items()}


def _write_tables(
    groups: dict[str, Analysis], found: Comparison, request: Request, labels: list[str]
) -> None:
    """Write the requested CSV files. `labels` are the names of the groups in `--edges`."""
    pairs, columns = _by_difference(found)
    for number, (title, done) in enumerate(groups.items(), 1):
        if done.intervals:
            low, high = done.intervals.couplings[:, *pairs.T]
            columns |= {f"low_{number}": low, f"high_{number}": high}
        if matrix := numbered(request.matrix, number):
            io.write_matrix(matrix, done.fit, coding=request.coding)
        if files := [*map(str, filter(None, (numbered(request.out, number), matrix)))]:
            say(f"Note: Wrote {' and '.join(files)} for {title}.")
    if request.edges is not None:
        titles: Any = {f"group_{k}": [x] * len(pairs) for k, x in enumerate(labels, 1)}
        write_pairs(request.edges, found.names, pairs, columns | titles)


def _show(groups: dict[str, Analysis], found: Comparison, permutations: int) -> None:
    for number, (title, done) in enumerate(groups.items(), 1):
        print(f"Group {number}: {title}")
        show_fit(done)
        print()
    first, second = found.strengths
    print(f"Tests of whether the groups differ, from {permutations:,} permutations")
    print(
        f"Network structure (the largest difference in any coupling): p = {found.p_structure:.3g}"
    )
    print(
        f"Total strength (the sum of the absolute couplings, {first:.4g} in group 1 and "
        f"{second:.4g} in group 2): p = {found.p_strength:.3g}"
    )
    pairs, columns = _by_difference(found)
    rows = [
        [found.names[i], found.names[j], *(f"{x:+.4f}" for x in values), f"{p:.3g}"]
        for (i, j), *values, p in zip(pairs[:_MAX_PAIRS], *columns.values(), strict=False)
        if values[-1]
    ]
    if rows:
        print("\nLargest differences")
        header = ["Between", "And", "Group 1", "Group 2", "Difference", "Corrected p"]
        show_table(header, rows)
        print(
            "Differences are group 2 minus group 1. To correct for multiple testing, each is\n"
            "compared with the largest difference in each permutation."
        )
