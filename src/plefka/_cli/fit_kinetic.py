"""plefka fit --kinetic"""

import warnings
from typing import Any

import jax

from .. import io
from .._fit.fit import fit
from .._fit.kinetic.fit import check_kinetic, held_out_scores
from ..io._files import naming
from .console import progress, say, to_json
from .fit_report import conclude, fit_record, show_fit
from .fit_run import FLOAT64_CELLS, Request, write_files

_WORSE = "On held-out time the model is worse than independent spins. Leave out --method."


def checked(request: Request, others: dict[str, Any]) -> Request:
    """With the method's full name. It refuses, before the table is read, what is not offered."""
    for name, value in (others | {"bootstrap": request.resamples}).items():
        if value:
            raise ValueError(f"--{name} does not go with --kinetic. Leave one of them out.")
    if request.coding not in ("spin", "binary"):
        raise ValueError(f"--coding is {request.coding!r}. Choose spin or binary.")
    short = request.method.removeprefix("kinetic-")
    method = "kinetic" if short in ("auto", "kinetic") else f"kinetic-{short}"
    check_kinetic(method, request.settings)
    return request._replace(method=method)


def run(table: io.Table, request: Request) -> None:
    """Fit the transitions, score them on held-out time, and write the files that were asked for."""
    with (
        jax.enable_x64(table.spins.size <= FLOAT64_CELLS),
        naming(request.file),
        warnings.catch_warnings(record=True) as raised,
        progress(),
    ):
        warnings.simplefilter("always", UserWarning)
        found = fit(table, request.method, **request.settings)
        if found.converged:
            if request.out is not None:
                io.save(request.out, found)
            write_files(found, request, None, None)
        scores = held_out_scores(found, table) if request.check else {}
    for note in found.notes[len(table.notes) :]:
        say(f"Note: {note}")
    cautions = [str(caught.message) for caught in raised if caught.category is UserWarning]
    cautions += [_WORSE] * (scores.get("held_out", 0) < scores.get("held_out_independent", 0))
    count = int(found.n_samples)  # type: ignore[arg-type]
    if request.as_json:
        print(to_json(fit_record(found, count, table.n_missing) | scores | {"warnings": cautions}))
    else:
        show_fit(found, count, scores, None)
    conclude(found, cautions)
