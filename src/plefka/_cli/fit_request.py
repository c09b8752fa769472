"""What `plefka fit` was asked for, and the steps that are the same for every family."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import typer

from .._fit.result import Fit
from ..io._files import naming
from .console import progress, say


class Request(NamedTuple):
    """The options that are not about reading the table."""

    file: Path
    method: str
    settings: dict[str, Any]  # pseudocount, l2 and l1; None where not given
    seed: int
    out: Path | None
    edges: Path | None
    plot: Path | None
    resamples: int | None
    check: bool
    as_json: bool


@contextlib.contextmanager
def fitting(request: Request, precise: bool) -> Iterator[Callable[[str], None]]:
    """Show progress, name the file in errors, and hold back warnings that the report repeats."""
    with jax.enable_x64(precise), naming(request.file), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Two values are never|The .* did not converge")
        with progress() as announce:
            yield announce


def fit_record(found: Fit, rows: int, n_missing: int) -> dict[str, Any]:
    """A fit, for --json."""
    settings = ("method", "reason", "pseudocount", "l2", "l1", "converged", "rootless", "notes")
    return {
        "names": found.names,
        "coding": found.coding,
        "fields": found.model.fields,
        "couplings": found.model.couplings,
        "n_samples": rows,
        "n_missing": n_missing,
        **{name: getattr(found, name) for name in settings},
    }


def show_method(found: Fit, size: str) -> None:
    """The first lines of a report."""
    penalties = {name: float(getattr(found, name)) for name in ("pseudocount", "l2", "l1")}
    settings = "".join(f", {name} {value:.3g}" for name, value in penalties.items() if value)
    print(f"{size}. Method: {found.method}{settings}.")
    if found.reason:
        print(f"Why: {found.reason}.")


def show_held_out(measure: str, held_out: float, held_out_independent: float) -> None:
    """The held-out score beside its baseline."""
    held = f"{held_out:.5f}" if math.isfinite(held_out) else "not available"
    print(f"Held-out {measure}: {held} (no couplings: {held_out_independent:.5f})")


def conclude(found: Fit, cautions: Sequence[str]) -> None:
    """Give the warnings, and fail if the fit did."""
    for caution in cautions:
        say(f"Warning: {caution}")
    if not found.converged:
        say("Error: the fit did not converge, so no file was written.")
        raise typer.Exit(1)
