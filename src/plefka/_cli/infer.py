"""plefka infer"""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import equinox as eqx
import jax
import numpy as np
import typer

from .._exact.sums import cheapest
from .._free_energy.adaptive_tap.free_energy import AdaptiveTAP
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.bethe.free_energy import Bethe
from .._free_energy.bethe.tree_reweighted import TreeReweighted
from .._free_energy.exact import Exact
from .._free_energy.kikuchi.free_energy import Kikuchi
from .._free_energy.plefka import TAP, Plefka, Weiss
from .._infer.infer import Answer, answer
from .._infer.minima import distinct
from .._infer.starts import solve_starts
from .._models.clamp import IMPOSSIBLE, as_clamp
from .._models.model import with_couplings
from .._sample.annealing import best_state
from .._sample.importance import annealed_importance_sampling
from .._solve.solution import Solution
from .._solve.solve import solve
from .._solve.status import Status
from .._support.checks import check_temperature
from ..io._files import naming
from ..io._read_model import read_model
from ..units._base import are_spins
from .console import AsJson, Encoding, Seed, is_given, progress, say, show_table, to_json

_METHODS = {"weiss": Weiss, "tap": TAP, "bethe": Bethe, "adaptive-tap": AdaptiveTAP, "exact": Exact}
_METHODS |= {"tree-reweighted": TreeReweighted, "kikuchi": Kikuchi}
_NAMES = f"auto, {', '.join(_METHODS)}, or plefka-3 to plefka-9"
_BOUNDS = {"weiss": ", a lower bound", "tree-reweighted": ", an upper bound"}
_REMEDIES = {
    Status.OUTSIDE_VALIDITY: "The couplings are too strong for this method. Leave out --method.",
    Status.NOT_FINITE: "The zeros are too much for this method. Leave out --method.",
}
_TOL = 1e-3
_BRIEF = 10  # seconds of exact sums, up to which the best state is found beside them
_STARTS, _WORK = 64, 2e6  # fewer starts, once a step of all would take more multiplications
# What a step costs, in products with the couplings, or for adaptive TAP in matrix products.
_COST = {"bethe": 20, "kikuchi": 1000, "adaptive-tap": 1 / 8}


def command(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A saved model, factor graph, QUBO or edge list.")],
    method: Annotated[str, typer.Option(help=f"{_NAMES}.")] = "auto",
    evidence: Annotated[Path | None, typer.Option(help="A UAI evidence file.")] = None,
    temperature: Annotated[float, typer.Option(help="1 is the model as it stands.")] = 1.0,
    starts: Annotated[
        int | None, typer.Option(min=1, help="For a named method; 64 or fewer.")
    ] = None,
    max_steps: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For each start.")] = 1000,
    max_cut: Annotated[
        bool, typer.Option("--max-cut", help="Negate the couplings, and report the best cut.")
    ] = False,
    ais: Annotated[bool, typer.Option("--ais", help="Check log Z by sampling.")] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
    budget: Annotated[float, typer.Option(help="About the most seconds for auto.")] = 30.0,
    case: Annotated[int | None, typer.Option(help="Which case of the evidence, from 1.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option(help="An edge list's two nodes, and then its weight.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether an edge list starts with names or counts.")
    ] = None,
    comments: Annotated[
        bool | None, typer.Option(help="Whether a # that could be in a name starts a comment.")
    ] = None,
    vartype: Annotated[
        str | None, typer.Option(help="binary or spin for energies, as in dimod; or couplings.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="The mark, if thousands are grouped.")] = None,
    encoding: Encoding = None,
) -> None:
    """Estimate a model's marginals and log Z, with their error, and find its best state."""
    check_temperature(temperature)
    if method != "auto":
        _free_energy(method)
        if is_given(context, "budget"):
            say("Note: --budget is for auto. A named --method takes --starts and --max-steps.")
    elif is_given(context, "starts") or is_given(context, "max_steps"):
        say("Note: --starts and --max-steps are for a named --method. auto takes --budget.")
    layout: Any = {"columns": columns, "header": header, "vartype": vartype, "decimal": decimal}
    layout["comments"] = comments
    source = read_model(file, evidence=evidence, case=case, encoding=encoding, **layout)
    say(f"Read {file} as {source.reading}")
    model, names, labels = source.model, source.names, source.coding
    key = jax.random.key(seed)
    with naming(file):
        model.units.require("states", "plefka infer")
    if max_cut:
        couplings = model.operator.stored_couplings
        if couplings is None or not (are_spins(model.units) and model.is_pairwise):
            raise ValueError(f"{file}: --max-cut is for pairs of spins. Leave it out.")
        model = with_couplings(model, -couplings)
    with naming(file), progress() as announce, ThreadPoolExecutor(1) as beside:
        held = as_clamp(None, model)
        best = functools.partial(best_state, model, held, key)
        if method == "auto" and cheapest(model, held)[1] < min(budget, _BRIEF):
            best = beside.submit(best).result  # type: ignore[assignment]
        if method == "auto":
            found = answer(model, key, temperature, None, budget, _TOL, True, announce)
            record, problem = _of_answer(found), found.doubt
        else:
            announce(method)
            tried = _solutions(model, method, key, starts, temperature, max_steps)
            record, problem = _of_solutions(method, tried)
        announce("the best state")
        state, allowed, proven = jax.device_get(best())
        if proven and not allowed:
            raise ValueError(IMPOSSIBLE)
        rows = zip(np.asarray(record["marginals"]), labels, strict=True)
        record |= {"names": names, "marginals": [row[: len(own)] for row, own in rows]}
        weight, cut = _weigh(model, state, max_cut) if allowed else (-np.inf, None)
        record |= {"state": state if allowed else None, "state_is_exact": proven}
        record["log_weight"] = weight
        record |= {"cut": cut} if max_cut else {}
        if ais:
            announce("annealed importance sampling")
            record["ais"] = annealed_importance_sampling(model, key, temperature=temperature)
    if as_json:
        print(to_json(record))
    elif are_spins(model.units) or not allowed:
        _show(record, labels, None if are_spins(model.units) else state)
    else:
        table = model.state_table("plefka infer")
        numbers = state if table.states is None else table.nearest(jax.device_put(state))
        _show(record, labels, np.asarray(numbers))
    if problem:
        say(f"Error: the run did not converge, so trust no figure. {problem}")
        raise typer.Exit(1)
    if record.get("n_solutions", 0) > 1:
        say(
            f"Warning: there are at least {record['n_solutions']} distinct solutions. The "
            "marginals and log Z are those of the best one, and leave out the weight of the others."
        )


def _of_answer(found: Answer) -> dict[str, Any]:
    status = Status.OUT_OF_STEPS if found.doubt else Status.CONVERGED
    outcome = {"method": found.method, "converged": not found.doubt, "status": status.name.lower()}
    figures = ("log_z", "marginals", "error", "log_z_error", "log_z_bounds")
    return outcome | {name: getattr(found, name) for name in figures}


def _of_solutions(method: str, tried: Solution) -> tuple[dict[str, Any], str | None]:
    found = distinct(tried)
    best = jax.tree.map(lambda x: np.asarray(x)[0], found or tried)
    status, is_exact = Status(int(best.status)), method == "exact"
    bounds = [
        best.log_z if found and method in ("exact", name) else side * np.inf
        for name, side in (("weiss", -1), ("tree-reweighted", 1))
    ]
    record = {"method": method, "converged": bool(found), "status": status.name.lower()}
    record |= {"n_starts": len(tried.status), "n_solutions": len(found), "log_z": best.log_z}
    record |= dict.fromkeys(("error", "log_z_error"), 0.0 if is_exact else None)
    record |= {"marginals": np.exp(best.log_marginals), "log_z_bounds": bounds}
    if not found:
        say(f"Note: {method} converged from none of {len(tried.status)} starts.")
    return record, None if found else _REMEDIES.get(
        status, "Raise --max-steps, or leave out --method."
    )


@eqx.filter_jit
def _weigh(model: Any, state: Any, with_cut: bool) -> tuple[Any, Any]:
    cut = (state @ model.apply(state) - model.apply(state**2).sum()) / 4 if with_cut else None
    return model.log_weight(state), cut


def _free_energy(method: str) -> AbstractFreeEnergy:
    if method in _METHODS:
        return _METHODS[method]()
    if method.startswith("plefka-") and method[7:].isdecimal():
        return Plefka(int(method[7:]))
    raise ValueError(f"There is no method {method!r}. Choose from {_NAMES}.")


def _solutions(
    model: Any, method: str, key: Any, starts: int | None, temperature: float, max_steps: int
) -> Solution:
    """A batch, converged or not."""
    free_energy = _free_energy(method)
    options: Any = {"temperature": temperature, "max_steps": max_steps}
    if method == "exact":
        return jax.tree.map(lambda x: x[None], solve(model, free_energy, **options))
    dense = method == "adaptive-tap" or getattr(free_energy, "order", 0) > 2
    work = model.fields.size**3 if dense else model.product_cost + model.fields.size
    work = max(1, int(work * _COST.get(method, 1)))
    starts = 1 if method == "tree-reweighted" else starts  # it has one minimum
    starts = starts or int(np.clip(_WORK // work, 1, _STARTS))
    return solve_starts(model, free_energy, key, starts, **options)


def _show(record: dict[str, Any], labels: Any, numbers: np.ndarray | None) -> None:
    names, marginals, state = record["names"], record["marginals"], record["state"]
    print(f"{len(names):,} units. Method: {record['method']}. Status: {record['status']}.", end="")
    if record["error"] is None:
        print(f" Starts: {record['n_starts']}. Distinct solutions: {record['n_solutions']}.")
        print(f"ln Z: {record['log_z']:.6f}{_BOUNDS.get(record['method'], '')}")
    elif record["method"] == "exact":
        print(f"\nln Z: {record['log_z']:.6f}")
    else:
        bounds = "{:.6g} and {:.6g}".format(*record["log_z_bounds"])
        print(
            f"\nln Z: {record['log_z']:.6f} ± {record['log_z_error']:.2g}, surely between {bounds}"
        )
        print(f"Mean error of the marginals: about {record['error']:.2g}")
    if sampled := record.get("ais"):
        print(
            f"ln Z by sampling: {sampled.log_z:.4f} ± {sampled.standard_error:.4f}, from "
            f"{sampled.effective_chains:.0f} effective chains"
        )
    which = "best state" if record["state_is_exact"] else "best state found"
    print(f"Log-weight of the {which}: {record['log_weight']:.6f}")
    if "cut" in record:
        print(f"Its cut: {record['cut']:.10g}")
    print()
    shown = range(min(len(names), 100))
    if numbers is not None:
        header = ["Unit", "Best", "Probabilities"]
        tables = (zip(labels[i], marginals[i], strict=True) for i in shown)
        cells = ["  ".join(f"{label}: {p:.6f}" for label, p in table) for table in tables]
        rows = [
            [names[i], labels[i][numbers[i]] if numbers[i] >= 0 else "?", cells[i]] for i in shown
        ]
    else:
        header = ["Spin", "P(-1)", "P(+1)", "Best"]
        rows = [[names[i], *(f"{p:.6f}" for p in marginals[i]), f"{state[i]:+.0f}"] for i in shown]
    show_table(header, rows)
    if len(names) > len(rows):
        print(f"and {len(names) - len(rows):,} more; --json lists them all")
