"""Rows of results, as JSON and as the manual's table."""

import operator
import re
from dataclasses import dataclass

from harness import Measure

_SIGNS = {"≥": operator.ge, "≤": operator.le}
_TABLE = re.compile(r"(?<=<!-- make bench -->\n).*?(?=<!-- end -->)", re.DOTALL)


@dataclass
class Row:
    """One result. `value` is None if the peer is missing, and `goal` is a text such as "≥ 2"."""

    task: str
    ours: Measure | None
    against: str
    other: Measure | None
    value: float | None
    unit: str
    goal: str = ""

    @property
    def met(self):
        if not self.goal or self.value is None:
            return None
        return bool(_SIGNS[self.goal[0]](self.value, float(self.goal[1:])))

    def record(self):
        sides = {
            name: side and {key: x for key, x in vars(side).items() if key != "result"}
            for name, side in (("ours", self.ours), ("other", self.other))
        }
        return vars(self) | sides | {"met": self.met, "line": self.line()}

    def line(self):
        figure = "missing" if self.value is None else f"{_rounded(self.value)}{self.unit}"
        goal = self.goal + {None: "", True: ", met", False: ", **missed**"}[self.met]
        cells = (self.task, _cell(self.ours), self.against, _cell(self.other), figure, goal)
        return f"| {' | '.join(cells)} |"


def speed_up(task, ours, peer, theirs, goal=""):
    return Row(task, ours, peer, theirs, theirs and theirs.warm / ours.warm, "× as fast", goal)


def cost(task, ours, against, other, goal=""):
    return Row(task, ours, against, other, ours.warm / other.warm, "× the time", goal)


def into_manual(page, machine, sections):
    """Replace the tables between the page's two markers. `sections` maps each title to its rows."""
    head = ["| Task | plefka | Baseline | Baseline's cost | Result | Goal |", "|---" * 6 + "|"]
    tables = ["\n".join([f"### {title}\n", *head, *lines]) for title, lines in sections.items()]
    text = "\n" + "\n\n".join([f"Measured on: {machine}.", *tables, ""])
    page.write_text(_TABLE.sub(lambda _: text, page.read_text("utf-8")), "utf-8")


def _rounded(value):
    return f"{value:,}" if isinstance(value, int) else f"{float(f'{value:.3g}'):,g}"


def _seconds(value):
    return f"{_rounded(1e3 * value)} ms" if value < 1 else f"{value:.1f} s"


def _cell(measure):
    if measure is None:
        return ""
    times = _seconds(measure.cold)
    times = times if measure.warm is None else f"{_seconds(measure.warm)} ({times})"
    return f"{times}, {measure.megabytes:,.0f} MB"
