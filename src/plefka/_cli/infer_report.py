"""The text that `plefka infer` prints."""

from typing import Any

import jax
import numpy as np

from .._models.model import AbstractModel
from ..units._base import are_spins
from .console import show_table

_BOUNDS = {"weiss": ", a lower bound", "tree-reweighted": ", an upper bound"}
_MAX_ROWS = 100


def show(record: dict[str, Any], model: AbstractModel) -> None:
    """Print the cut if there is one, then the estimates, and then a row for each unit."""
    if "cut" in record:
        print(f"Cut: {record['cut']:.15g}, {_how_found(record)}")
    if "log_z" in record:
        _show_estimates(record)
        print(f"Log-weight of the best state: {record['log_weight']:.6f}, {_how_found(record)}")
    print()
    show_table(*_table(record, model))
    if len(record["names"]) > _MAX_ROWS:
        print(f"and {len(record['names']) - _MAX_ROWS:,} more; --json lists them all")


def _how_found(record: dict[str, Any]) -> str:
    if record["state_is_exact"]:
        return "proven optimal"
    template = "found by {n_hits:,} of {n_restarts:,} restarts of {n_sweeps:,} sweeps, not proven"
    return template.format(**record) + " optimal"


def _show_estimates(record: dict[str, Any]) -> None:
    method, log_z = record["method"], f"ln Z: {record['log_z']:.6f}"
    print(f"{len(record['names']):,} units. Method: {method}. Status: {record['status']}.", end="")
    if method == "exact":
        print(f"\n{log_z}")
    elif "n_starts" in record:
        print(f" Starts: {record['n_starts']}. Distinct solutions: {record['n_solutions']}.")
        print(log_z + _BOUNDS.get(method, ""))
    else:
        bounds = "{:.6g} and {:.6g}".format(*record["log_z_bounds"])
        print(f"\n{log_z} ± {record['log_z_error']:.2g}, surely between {bounds}")
        if method != "symmetry":
            print(f"Mean error of the marginals: about {record['error']:.2g}")
    if sampled := record.get("ais"):
        print(
            f"ln Z by sampling: {sampled.log_z:.4f} ± {sampled.standard_error:.4f}, from "
            f"{sampled.effective_chains:.0f} effective chains"
        )


def _table(record: dict[str, Any], model: AbstractModel) -> tuple[list[str], list[list[str]]]:
    """Return the header and the first rows. States go by their labels, unless those are ±1."""
    names, coding, state = record["names"][:_MAX_ROWS], record["coding"], record["state"]
    if "marginals" not in record:
        return ["Node", "Side"], [
            [name, coding[i][int(state[i] > 0)]] for i, name in enumerate(names)
        ]
    marginals, rows = record["marginals"], []
    if are_spins(model.units) and set(coding) == {("-1", "1")}:
        for i, name in enumerate(names):
            rows.append([name, *(f"{p:.6f}" for p in marginals[i]), f"{state[i]:+.0f}"])
        return ["Spin", "P(-1)", "P(+1)", "Best"], rows
    numbers = None if state is None else _state_numbers(model, state)
    for i, name in enumerate(names):
        labels = [label or "(unseen)" for label in coding[i]]
        cells = (f"{label}: {p:.6f}" for label, p in zip(labels, marginals[i], strict=True))
        rows.append([name, "?" if numbers is None else labels[numbers[i]], "  ".join(cells)])
    return ["Unit", "Best", "Probabilities"], rows


def _state_numbers(model: AbstractModel, state: np.ndarray) -> np.ndarray:
    """Return the index of each unit's state among its labels."""
    if are_spins(model.units):
        return (state > 0).astype(int)
    table = model.state_table("plefka infer")
    return np.asarray(state if table.states is None else table.nearest(jax.device_put(state)))
