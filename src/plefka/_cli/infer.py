"""plefka infer"""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from .._exact.sums import cheapest
from .._infer.infer import is_symmetric
from .._models.clamp import IMPOSSIBLE
from .._sample.annealing import MAX_SWEEPS, Best, best_state, best_state_within
from .._sample.importance import annealed_importance_sampling
from .._support.checks import check_scalar, check_temperature
from ..io._files import naming
from ..io._read_model import read_model
from .console import AsJson, Encoding, Seed, is_given, progress, say, to_json
from .infer_methods import NAMES, by_name, chosen_by_auto, free_energy_named
from .infer_question import as_max_cut, clamp_of, weigh
from .infer_report import show

_BRIEF = 10  # seconds of exact sums, up to which the best state is found beside them


def command(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A saved model, factor graph, QUBO or edge list.")],
    method: Annotated[str, typer.Option(help=f"{NAMES}.")] = "auto",
    evidence: Annotated[Path | None, typer.Option(help="A UAI evidence file.")] = None,
    temperature: Annotated[float, typer.Option(help="1 is the model as it stands.")] = 1.0,
    starts: Annotated[
        int | None, typer.Option(min=1, help="For a named method; 64 or fewer.")
    ] = None,
    max_steps: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For each start.")] = 1000,
    max_cut: Annotated[
        bool, typer.Option("--max-cut", help="Find the best cut, by the weights of the edges.")
    ] = False,
    ais: Annotated[bool, typer.Option("--ais", help="Check log Z by sampling.")] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
    budget: Annotated[
        float, typer.Option(help="About the most seconds for auto, or for the cut.")
    ] = 30.0,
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
    given: Annotated[
        list[str] | None, typer.Option(metavar="NAME=STATE", help="Clamp a unit; can be repeated.")
    ] = None,
    sweeps: Annotated[
        int | None, typer.Option(min=1, max=MAX_SWEEPS, help="Anneal for so many sweeps.")
    ] = None,
    restarts: Annotated[int | None, typer.Option(min=1, help="Anneal so many restarts.")] = None,
) -> None:
    """Estimate a model's marginals and log Z, with their error, and find its best state."""
    check_temperature(temperature)
    check_scalar(budget, "--budget", "a positive number of seconds", lambda x: x > 0)
    if method != "auto":
        free_energy_named(method)
    only_cut = max_cut and not (ais or is_given(context, "method"))
    _note_unused_flags(context, method, only_cut)
    layout: Any = {"columns": columns, "header": header, "vartype": vartype, "decimal": decimal}
    layout["comments"] = comments
    source = read_model(file, evidence=evidence, case=case, encoding=encoding, **layout)
    say(f"Read {file} as {source.reading}")
    key, problem = jax.random.key(seed), None
    record: dict[str, Any] = {}
    with naming(file), progress() as announce, ThreadPoolExecutor(1) as beside:
        source.model.units.require("states", "plefka infer")
        clamp = clamp_of(given or [], source)
        model = as_max_cut(source) if max_cut else source.model
        effort: Any = {"n_sweeps": sweeps, "n_restarts": restarts}
        search: Any = functools.partial(best_state, model, clamp, key, **effort)
        if only_cut and sweeps is None:
            search = functools.partial(best_state_within, budget, model, clamp, key, restarts)
        elif method == "auto" and not (sweeps or restarts):
            is_brief = cheapest(model, clamp)[1] < min(budget, _BRIEF)
            search = beside.submit(search).result if is_brief else search
        if method != "auto":
            announce(method)
            record, problem = by_name(model, clamp, method, key, starts, temperature, max_steps)
        elif not only_cut:
            record, problem = chosen_by_auto(model, clamp, key, temperature, budget, announce)
        announce("the best state")
        best: Best = jax.device_get(search())
        if best.is_exact and not best.is_allowed:
            raise ValueError(IMPOSSIBLE)
        if record:
            rows = zip(np.asarray(record["marginals"]), source.coding, strict=True)
            record["marginals"] = [row[: len(labels)] for row, labels in rows]
        record = _of_best(model, best, max_cut) | record
        record |= {"names": source.names, "coding": source.coding}
        if ais:
            announce("annealed importance sampling")
            conditions: Any = {"temperature": temperature, "clamp": clamp}
            record["ais"] = annealed_importance_sampling(model, key, **conditions)
    if as_json:
        print(to_json(record))
    else:
        show(record, model)
    if not only_cut:
        _qualify(record, problem, is_symmetric(model, clamp))


def _note_unused_flags(context: typer.Context, method: str, only_cut: bool) -> None:
    def has(*names: str) -> bool:
        return any(is_given(context, name) for name in names)

    if method != "auto" and has("budget"):
        say("Note: --budget is for auto. A named --method takes --starts and --max-steps.")
    if method == "auto" and has("starts", "max_steps"):
        say("Note: --starts and --max-steps are for a named --method. auto takes --budget.")
    if only_cut and has("temperature"):
        say("Note: --temperature does not change the best cut. For marginals, add --method auto.")
    if only_cut and has("sweeps") and has("budget"):
        say("Note: --sweeps sets the length of the search, so --budget has no effect.")


def _of_best(model: Any, best: Best, with_cut: bool) -> dict[str, Any]:
    """Return what the report says of the best state."""
    log_weight, cut = weigh(model, best.state, with_cut) if best.is_allowed else (-np.inf, None)
    record: dict[str, Any] = {"cut": cut} if with_cut else {}
    record |= {"state": best.state if best.is_allowed else None, "state_is_exact": best.is_exact}
    record["log_weight"] = log_weight
    if not best.is_exact:
        record |= {"n_sweeps": best.n_sweeps, "n_restarts": len(best.log_weights)}
        record["n_hits"] = best.n_hits if best.is_allowed else 0
    return record


def _qualify(record: dict[str, Any], problem: str | None, symmetric: bool) -> None:
    """Say how far the marginals and log Z hold, and exit with 1 if they did not converge."""
    if symmetric:
        say(
            "Note: with no fields, flipping all spins changes nothing, so each marginal is exactly "
            "one half. Clamp a spin with --given to see how the others follow it."
        )
    figures = "log Z" if symmetric else "the marginals and log Z"
    if problem:
        say(f"Error: the run did not converge, so do not trust {figures}. {problem}")
        raise typer.Exit(1)
    if record.get("n_solutions", 0) > 1:
        say(
            f"Warning: there are at least {record['n_solutions']} distinct solutions. Only the "
            f"best one gave {figures}, so the weight of the others is left out."
        )
