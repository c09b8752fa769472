"""A fit with all of its diagnostics, for a report in text or in figures."""

from typing import Any, NamedTuple

from ..result import Fit
from .assess import Report
from .bootstrap import Intervals
from .networks import Strength


class Analysis(NamedTuple):
    """What `plefka fit` found out about one table. A diagnostic that was not asked for is None."""

    fit: Fit
    rows: int  # of a kinetic fit, its transitions
    n_missing: int
    figures: dict[str, Any]  # the numbers of its check, by name
    warnings: list[str]
    report: Report | None = None
    intervals: Intervals | None = None
    strength: Strength | None = None
