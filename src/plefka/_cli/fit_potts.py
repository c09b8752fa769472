"""plefka fit --categorical"""

from typing import Any

import jax
import numpy as np

from .. import io
from .._data.table import listed
from .._fit.fit import fit
from .._fit.potts.doubts import held_out_scores, potts_warnings
from .._fit.potts.methods import check_method
from .._fit.result import Fit
from ..io._export import strongest_first
from .console import show_table, to_json
from .fit_request import Request, conclude, fit_record, fitting, show_held_out, show_method

_FLOAT64_INDICATORS = 2_000_000  # larger tables are fitted in float32, at twice the speed


def check_request(request: Request) -> None:
    """Refuse, before the table is read, what only an Ising fit offers."""
    check_method(request.method, request.settings["l1"], request.settings["l2"])
    if request.plot is not None or request.resamples is not None:
        raise ValueError(
            "--plot and --bootstrap are for binary data. With --categorical, --edges writes each "
            "pair's strength; or make the data binary with --threshold."
        )


def run(table: io.CategoricalTable, request: Request) -> None:
    """Fit a Potts model, report on it, and write the files that were asked for."""
    precise = table.states.size * max(map(len, table.coding)) <= _FLOAT64_INDICATORS
    with fitting(request, precise) as announce:
        key = jax.random.key(request.seed)
        announce("fitting")
        found = fit(table, request.method, key=key, **request.settings)
        if request.out is not None and found.converged:
            io.save(request.out, found)
        announce("checking the fit")
        scores = held_out_scores(found, table, key) if request.check else {}
        cautions = potts_warnings(found, table, scores)
    if request.as_json:
        record = fit_record(found, len(table.states), table.n_missing)
        print(to_json(record | scores | {"warnings": cautions}))
    else:
        _show(found, table, scores)
    conclude(found, cautions)
    if request.edges is not None:
        io.write_edges(request.edges, found)


def _show(found: Fit, table: io.CategoricalTable, scores: dict[str, Any]) -> None:
    names, coding = found.names, found.coding
    show_method(found, f"{len(table.states):,} rows, {len(names):,} categorical columns")
    if scores:
        print()
        show_held_out(**scores)
    print()
    show_table(
        ["Column", "Levels"],
        [[x, listed(list(y), 8)] for x, y in zip(names[:30], coding, strict=False)],
    )
    if len(names) > 30:
        print(f"and {len(names) - 30:,} more; --json lists them all")
    couplings, (pairs, strengths), rows = (
        np.asarray(found.model.couplings),
        strongest_first(found.model),
        [],
    )
    for (i, j), strength in zip(pairs[:10], strengths, strict=False):
        block = couplings[i, :, j]
        a, b = np.unravel_index(block.argmax(), block.shape)
        favoured = f"{coding[i][a]} with {coding[j][b]} ({block[a, b]:+.3f})"
        rows.append([names[i], names[j], f"{strength:.4f}", favoured])
    if rows:
        print()
        show_table(["Strongest pairs", "", "Strength", "Most favoured"], rows)
