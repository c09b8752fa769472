"""A fit with all of its diagnostics, for a report in text or in figures."""

from typing import Any, NamedTuple

from ..result import Fit
from .assess import Report
from .bootstrap import Intervals
from .networks import Strength


class Analysis(NamedTuple):
    """The results of `plefka fit` for one table. A diagnostic that was not requested is None."""

    fit: Fit
    rows: int  # For a kinetic fit, this counts transitions.
    n_missing: int
    figures: dict[str, Any]  # the scores and errors to report, by name
    warnings: list[str]
    report: Report | None = None
    intervals: Intervals | None = None
    strength: Strength | None = None
