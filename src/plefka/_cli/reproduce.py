"""`plefka reproduce`: run the experiments of the two papers."""

import enum
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from .._support.memory import check_memory
from ..io._files import check_writable, write_atomically
from .console import AsJson, Seed, progress, say, show_table, to_json

_FAILURES = {"singular": "singular", "rootless": "no root", "not_converged": "not converged"}
_METHODS_KEY = """\
The names are the paper's: "factorised" has no couplings, "Weiss" is naive mean field, and
diagonal weights couple each spin to itself. A KL divergence near ±1e-16 is rounding error.
The last rows count fits, out of {:,} for each J. A singular fit gave no finite model. "No root"
means that the method's equations had no solution, so an approximate one was used.
"""
_VERDICTS_KEY = """\
A claimed value or range agrees if the interval overlaps it. A claimed inequality agrees if the
whole interval satisfies it, and is unclear if only part does."""
_MEASURES_KEY = """\
Claims about MFT and BM are Peterson and Anderson's. Δ is the mean absolute error of MFT's
correlations, and "Δ at 4" is for 4 hidden units. A speed-up is BM's cost divided by MFT's, to
reach 90% of BM's final rate of error-free cycles. It is undefined if that rate is zero, or if
MFT never reaches the target."""


class Paper(enum.StrEnum):
    peterson_anderson = "peterson-anderson"
    kappen_rodriguez = "kappen-rodriguez"


def command(
    paper: Annotated[
        Paper | None,
        typer.Argument(
            help="The paper to reproduce: Peterson and Anderson (1987), or Kappen and Rodríguez "
            "(1998). By default both are run."
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(help="Write the figures and the results to this folder.")
    ] = Path("results"),
    experiments: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Run this many independent experiments for each setting."
        ),
    ] = 100,
    seed: Seed = 0,
    open_questions: Annotated[
        bool,
        typer.Option(
            "--open-questions",
            help="Also run experiments on the questions that the papers left open.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rerun the experiments of two papers on mean-field learning, and test their claims."""
    from ..papers._reproduce import EXPERIMENT_BYTES, STAGES, Reproduction
    from ..plot._canvas import render

    job = f"Running {experiments:,} experiments"
    check_memory(EXPERIMENT_BYTES * experiments, job, "Lower --experiments.")
    out.mkdir(parents=True, exist_ok=True)
    for path in {out / "results.json", *out.glob("timing.json"), *out.glob("*-*.png")}:
        check_writable(path)
    parts = [item.name for item in Paper if paper in (None, item)]
    parts += ["open_questions"] * open_questions
    with progress(sum(STAGES[part] for part in parts) + 1) as announce:
        run = Reproduction(seed, experiments, announce)
        for part in parts:
            getattr(run, part)()
        results = to_json(run.results | {"claims": run.claims})
        write_atomically(out / "results.json", results.encode())
        if run.seconds:
            timing = {"seconds": run.seconds, "claims": run.timed_claims}
            write_atomically(out / "timing.json", to_json(timing).encode())
        announce("drawing the figures")
        for name, figure in _figures(run.results):
            write_atomically(out / f"{name}.png", render(figure))
    files = "results.json, timing.json" if run.seconds else "results.json"
    say(f"Wrote {files} and the figures to the folder {out}")
    if as_json:
        print(results)
    else:
        _show(run.results, run.claims + run.timed_claims)


def _figures(results: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    from ..plot import _kappen_rodriguez, _peterson_anderson

    if "learned" in results:
        for number, figure in _peterson_anderson.figures(results):
            yield f"peterson-anderson-{number:02}", figure
    if "kl" in results:
        yield "kappen-rodriguez-1", _kappen_rodriguez.figure_one(results)
    if "open_questions" in results:
        for name, figure in _kappen_rodriguez.open_questions(results["open_questions"]):
            yield f"open-{name}", figure


def _show(results: dict[str, Any], claims: list) -> None:
    from ..papers._learning import CYCLES, STREAK, TITLES
    from ..papers._spin_glass import PAPER_NAMES

    if "learned" in results:
        rows = [
            [TITLES[task], f"{x['mft']:.0f}", f"{x['bm']:.0f}"]
            for task, x in results["learned"].items()
        ]
        print("Peterson and Anderson: the percentage of experiments that learned each task")
        show_table(["Task", "Mean field (MFT)", "Stochastic Boltzmann machine (BM)"], rows)
        print(
            f"A task is learned after {STREAK} correct patterns in a row, within {CYCLES} cycles "
            "(weight updates).\n"
        )
    if "kl" in results:
        rows = [
            [PAPER_NAMES[name], *(f"{x:.2g}" for x in kl.values())]
            for name, kl in results["kl"].items()
        ]
        rows += [
            [f"{PAPER_NAMES[name]}: {words}", *map(str, counts.values())]
            for flaw, words in _FAILURES.items()
            for name, counts in results[flaw].items()
            if any(counts.values()) or (name, flaw) == ("nmf", "singular")
        ]
        print(
            "Kappen and Rodríguez: the mean KL divergence from the true to the fitted model, in "
            "nats,\nat each coupling strength J"
        )
        show_table(["Method", *(f"J = {x}" for x in results["kl"]["exact"])], rows)
        print(_METHODS_KEY.format(results["settings"]["experiments"]))
    rows = [[c.claim, c.measure, *_estimate(c), c.verdict] for c in claims]
    show_table(["The paper's claim", "Measure", "This run", "95% interval", "Agrees"], rows)
    print(_VERDICTS_KEY)
    if any(c.verdict == "exceeded" for c in claims):
        print("The verdict 'exceeded' means that the effect is larger than the paper claims.")
    if "learned" in results:
        print(_MEASURES_KEY)


def _estimate(claim: Any) -> tuple[str, str]:
    """Return the value and the interval of a claim as text, with words where they are unknown."""
    value = "undefined" if math.isnan(claim.value) else f"{claim.value:.3g}"
    is_known = math.isfinite(claim.low) or math.isfinite(claim.high)
    return value, f"{claim.low:.3g} to {claim.high:.3g}" if is_known else "not available"
