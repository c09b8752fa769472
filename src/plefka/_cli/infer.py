"""plefka infer"""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from .._free_energy.adaptive_tap import AdaptiveTAP
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.bethe import Bethe
from .._free_energy.exact import Exact
from .._free_energy.plefka import TAP, Plefka, Weiss
from .._models.base import couplings_of, system_of, with_couplings
from .._models.exact_sums import listed_part
from .._sample.importance import annealed_importance_sampling
from .._solve.minima import distinct, ground_state
from .._solve.solution import Solution
from .._solve.solve import solve
from .._solve.starts import solve_starts
from .._solve.status import Status
from ..io._files import naming
from ..io._read_model import read_model
from .console import AsJson, Seed, progress, say, show_table, to_json

_METHODS = {"weiss": Weiss, "tap": TAP, "bethe": Bethe, "adaptive-tap": AdaptiveTAP, "exact": Exact}
_NAMES = f"auto, {', '.join(_METHODS)}, or plefka-3 to plefka-9"
_MAX_EXACT = 24
_STARTS, _WORK = 64, 2e6  # fewer starts, once a step of all would take more multiplications


def command(
    file: Annotated[Path, typer.Argument(help="A saved model, UAI or libDAI file, or edge list.")],
    method: Annotated[str, typer.Option(help=f"{_NAMES}.")] = "auto",
    evidence: Annotated[Path | None, typer.Option(help="A UAI evidence file.")] = None,
    temperature: Annotated[float, typer.Option(help="1 is the model as it stands.")] = 1.0,
    starts: Annotated[int | None, typer.Option(min=1, help="Annealed starts; 64 or fewer.")] = None,
    max_steps: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For each start.")] = 1000,
    max_cut: Annotated[
        bool, typer.Option("--max-cut", help="Negate the couplings, and report the best cut.")
    ] = False,
    ais: Annotated[bool, typer.Option("--ais", help="Check log Z by sampling.")] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Estimate a model's marginals and log Z, and round them to a likely state."""
    if method != "auto":
        _free_energy(method)
    source = read_model(file, evidence=evidence)
    model, names, labels = source.model, source.names, source.coding
    system, key = system_of(model), jax.random.key(seed)
    with naming(file):
        states = system.law.listed("plefka infer")
    if max_cut:
        if not system.is_pairs_of_spins or (couplings := couplings_of(model)) is None:
            raise ValueError(f"{file}: --max-cut is for pairs of spins. Leave it out.")
        model = with_couplings(model, -couplings)
    automatic = ["bethe", "weiss"] if system.links.is_pairwise else ["weiss"]
    if (listed := listed_part(system)) and listed.log2_states <= _MAX_EXACT:
        automatic = ["exact"]
    with naming(file), progress() as announce:
        for name in automatic if method == "auto" else [method]:
            announce(name)
            tried = _solutions(model, name, key, starts, temperature, max_steps)
            found = distinct(tried)
            if found:
                break
            say(f"Note: {name} converged from none of {len(tried.status)} starts.")
        count, ranked = len(found), found or tried
        best = jax.tree.map(lambda x: np.asarray(x)[0], ranked)
        state = np.asarray(ground_state(model, ranked))
        table = np.exp(best.log_marginals)
        record: dict[str, Any] = {
            "method": name,
            "converged": count > 0,
            "status": Status(int(best.status)).name.lower(),
            "log_z": best.log_z,
            "n_starts": len(tried.status),
            "n_solutions": count,
            "names": names,
            "marginals": [row[: len(own)] for row, own in zip(table, labels, strict=True)],
            "state": state,
            "log_weight": model.log_weight(state),
        }
        if max_cut:
            record["cut"] = (state @ model.apply(state) - model.apply(state**2).sum()) / 4
        if ais:
            announce("annealed importance sampling")
            record["ais"] = annealed_importance_sampling(model, key, temperature=temperature)
    if as_json:
        print(to_json(record))
    else:
        numbers = (
            state if states.states is None else np.asarray(states.nearest(jax.device_put(state)))
        )
        _show(record, labels, None if system.law.is_spin else numbers)
    if not count:
        say(f"Error: the run did not converge, so trust no figure. {_remedy(best.status)}")
        raise typer.Exit(1)
    if count > 1:
        say(
            f"Warning: there are at least {count} distinct solutions. The marginals and log Z "
            "are those of the best one, and leave out the weight of the others."
        )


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
    work = model.fields.size**3 if dense else system_of(model).links.size + model.fields.size
    work *= 20 if method == "bethe" else 1  # a message is dear, and may use up every step
    starts = starts or int(np.clip(_WORK // work, 1, _STARTS))
    return solve_starts(model, free_energy, key, starts, **options)


def _remedy(status: Any) -> str:
    if status == Status.OUTSIDE_VALIDITY:
        return "The couplings are too strong for this method. Use --method weiss."
    return "Raise --max-steps, or use --method weiss."


def _show(record: dict[str, Any], labels: Any, numbers: np.ndarray | None) -> None:
    names, marginals, state = record["names"], record["marginals"], record["state"]
    print(
        f"{len(names):,} units. Method: {record['method']}. Status: {record['status']}. "
        f"Starts: {record['n_starts']}. Distinct solutions: {record['n_solutions']}."
    )
    bound = ", a lower bound" if record["method"] == "weiss" else ""
    print(f"ln Z: {record['log_z']:.6f}{bound}")
    if sampled := record.get("ais"):
        print(
            f"ln Z by sampling: {sampled.log_z:.4f} ± {sampled.standard_error:.4f}, from "
            f"{sampled.effective_chains:.0f} effective chains"
        )
    print(f"Log-weight of the best state found: {record['log_weight']:.6f}")
    if "cut" in record:
        print(f"Its cut: {record['cut']:.10g}")
    print()
    shown = range(min(len(names), 100))
    if numbers is not None:
        header = ["Unit", "Best", "Probabilities"]
        tables = (zip(labels[i], marginals[i], strict=True) for i in shown)
        cells = ["  ".join(f"{label}: {p:.6f}" for label, p in table) for table in tables]
        rows = [[names[i], labels[i][numbers[i]], cells[i]] for i in shown]
    else:
        header = ["Spin", "P(-1)", "P(+1)", "Best"]
        rows = [[names[i], *(f"{p:.6f}" for p in marginals[i]), f"{state[i]:+.0f}"] for i in shown]
    show_table(header, rows)
    if len(names) > len(rows):
        print(f"and {len(names) - len(rows):,} more; --json lists them all")
