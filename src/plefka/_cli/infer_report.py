"""The text report of `plefka infer`."""

from typing import Any

import jax
import numpy as np

from .._models.model import AbstractModel
from ..units._base import are_spins
from .console import show_table
from .infer_methods import title_of

_BOUNDS = {"weiss": ", a lower bound", "tree-reweighted": ", an upper bound"}
_STATUSES = {
    "out_of_steps": "not converged within --max-steps",
    "outside_validity": "the approximation does not hold for this model",
}
_MAX_ROWS = 100


def show(record: dict[str, Any], model: AbstractModel, temperature: float) -> None:
    """Print the cut if there is one, then the estimates, and then a table of the units."""
    if "cut" in record:
        print(f"Cut weight: {record['cut']:.15g}, {_how_found(record)}")
    if "log_z" in record:
        _show_estimates(record, temperature)
        at = "" if temperature == 1 else ", at temperature 1"
        print(
            f"Log-weight (unnormalised log-probability) of the best (most probable) state{at}: "
            f"{record['log_weight']:.6f}, {_how_found(record)}"
        )
    print()
    show_table(*_table(record, model))
    if len(record["names"]) > _MAX_ROWS:
        hidden = len(record["names"]) - _MAX_ROWS
        units = "variables" if "marginals" in record else "nodes"
        print(f"{hidden:,} more {units} are not shown. --json lists them all.")


def _how_found(record: dict[str, Any]) -> str:
    if record["state_is_exact"]:
        return "proven optimal"
    return (
        "not proven optimal (found by {n_hits:,} of {n_restarts:,} annealing restarts, each of "
        "{n_sweeps:,} sweeps)".format(**record)
    )


def _show_estimates(record: dict[str, Any], temperature: float) -> None:
    method, log_z = record["method"], f"log Z: {record['log_z']:.6f}"
    status = _STATUSES.get(record["status"], record["status"].replace("_", " "))
    if "n_starts" not in record and not record["converged"]:  # auto has no limit on its steps
        status = "not converged"
    at = "" if temperature == 1 else f" at temperature {temperature:g}"
    outcome = "" if method == "exact" and record["converged"] else f" Status: {status}."
    print(f"{len(record['names']):,} variables{at}. Method: {title_of(method)}.{outcome}")
    if method == "exact":
        print(log_z)
    elif "n_starts" in record:
        print(
            f"Starting points: {record['n_starts']}. Distinct solutions: {record['n_solutions']}."
        )
        if not record["converged"]:
            print("No start gave a valid solution. These numbers are from where the first stopped.")
        print(log_z + _BOUNDS.get(method, ""))
    else:
        bounds = "{:.6g} to {:.6g}".format(*record["log_z_bounds"])
        print(f"{log_z} ± {record['log_z_error']:.2g} (rigorous bounds: {bounds})")
        if method != "symmetry":
            print(f"Estimated mean absolute error of the marginals: {record['error']:.2g}")
    if sampled := record.get("ais"):
        print(
            f"log Z by annealed importance sampling: {sampled.log_z:.4f} ± "
            f"{sampled.standard_error:.4f}, from {sampled.effective_chains:.0f} effective chains"
        )


def _table(record: dict[str, Any], model: AbstractModel) -> tuple[list[str], list[list[str]]]:
    """Return the header and the first rows of the table of units.

    Spins labelled -1 and 1 get a column for each state. Other states are listed with their labels.
    """
    names, coding, state = record["names"][:_MAX_ROWS], record["coding"], record["state"]
    if "marginals" not in record:
        return ["Node", "Side"], [
            [name, coding[i][int(state[i] > 0)]] for i, name in enumerate(names)
        ]
    marginals, rows = record["marginals"], []
    if are_spins(model.units) and set(coding) == {("-1", "1")}:
        for i, name in enumerate(names):
            rows.append([name, *(f"{p:.6f}" for p in marginals[i]), f"{state[i]:+.0f}"])
        return ["Spin", "P(-1)", "P(+1)", "Best state"], rows
    numbers = None if state is None else _state_numbers(model, state)
    for i, name in enumerate(names):
        labels = [label or "(unseen)" for label in coding[i]]
        cells = (f"{label}: {p:.6f}" for label, p in zip(labels, marginals[i], strict=True))
        rows.append([name, "?" if numbers is None else labels[numbers[i]], "  ".join(cells)])
    return ["Variable", "Best state", "Marginals (state: probability)"], rows


def _state_numbers(model: AbstractModel, state: np.ndarray) -> np.ndarray:
    """Return the index of each unit's state among its labels."""
    if are_spins(model.units):
        return (state > 0).astype(int)
    table = model.state_table("plefka infer")
    return np.asarray(state if table.states is None else table.nearest(jax.device_put(state)))
