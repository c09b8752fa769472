"""`plefka infer`: estimate the marginals and log Z of a model, and find its most probable state."""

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
from .infer_methods import NAMES, by_name, chosen_by_auto, free_energy_named, title_of
from .infer_question import as_max_cut, clamp_of, weigh
from .infer_report import show

# If the exact sums take fewer seconds than this, the most probable state is found in parallel.
_BRIEF = 10


def command(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            help="The model: a file saved by plefka fit --out, a factor graph (UAI or libDAI), a "
            "QUBO, a Matrix Market file or an edge list."
        ),
    ],
    method: Annotated[
        str,
        typer.Option(
            help=f"Compute the marginals and log Z by this method: {NAMES}. With auto, the sums "
            "are exact if they can be done within --budget, and otherwise approximations are "
            "checked against sampling. Here weiss is naive mean field, bethe is belief "
            "propagation, and plefka-N is Plefka's expansion to order N, of which TAP is order 2.",
            rich_help_panel="Marginals and log Z",
        ),
    ] = "auto",
    evidence: Annotated[
        Path | None,
        typer.Option(
            help="Clamp the variables that are observed in this UAI evidence file.",
            rich_help_panel="Evidence",
        ),
    ] = None,
    temperature: Annotated[
        float,
        typer.Option(
            help="Compute the marginals and log Z at this temperature. A temperature of 1 gives "
            "the model as it is in the file.",
            rich_help_panel="Marginals and log Z",
        ),
    ] = 1.0,
    starts: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Solve from this many starting points, and report the best solution. The default "
            "is 64, or fewer for a large model. It does not apply to --method auto.",
            rich_help_panel="Marginals and log Z",
            metavar="N",
        ),
    ] = None,
    max_steps: Annotated[
        int,
        typer.Option(
            min=0,
            max=2**31 - 1,
            help="Let the solver take at most this many steps from each starting point. It does "
            "not apply to --method auto.",
            rich_help_panel="Marginals and log Z",
            metavar="N",
        ),
    ] = 1000,
    max_cut: Annotated[
        bool,
        typer.Option(
            "--max-cut",
            help="Search for the maximum cut of the graph, with the numbers in the file as edge "
            "weights.",
            rich_help_panel="Most probable state",
        ),
    ] = False,
    ais: Annotated[
        bool,
        typer.Option(
            "--ais",
            help="Also estimate log Z by annealed importance sampling, as an independent check.",
            rich_help_panel="Marginals and log Z",
        ),
    ] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
    budget: Annotated[
        float,
        typer.Option(
            help="Limit --method auto, or the search of --max-cut, to about this many seconds.",
            rich_help_panel="Marginals and log Z",
        ),
    ] = 30.0,
    case: Annotated[
        int | None,
        typer.Option(
            help="Use this case, counted from 1, if the --evidence file holds several.",
            rich_help_panel="Evidence",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMNS",
            help="Read an edge list from these columns, given by name or position: the two nodes, "
            "and then the weight.",
            rich_help_panel="Input",
        ),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(
            help="Say whether the first line of an edge list holds names or counts instead of an "
            "edge. By default this is detected.",
            rich_help_panel="Input",
        ),
    ] = None,
    comments: Annotated[
        bool | None,
        typer.Option(
            help="Say whether a # or % in an edge list starts a comment, or is part of a node's "
            "name. This is needed only if the file is ambiguous.",
            rich_help_panel="Input",
        ),
    ] = None,
    vartype: Annotated[
        str | None,
        typer.Option(
            help="Say what the weights in the file are: 'binary' or 'spin' for energies of 0/1 or "
            "±1 variables, as in dimod, or 'couplings' for the couplings of an Ising model. "
            "By default they are couplings, unless the file looks like a QUBO or declares a type.",
            rich_help_panel="Input",
        ),
    ] = None,
    decimal: Annotated[
        str | None,
        typer.Option(
            help="Take this character, '.' or ',', as the decimal mark of an edge list in which "
            "the other character groups thousands.",
            rich_help_panel="Input",
        ),
    ] = None,
    encoding: Encoding = None,
    given: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=STATE",
            help="Clamp the variable NAME to STATE, so that the results are conditional on it. "
            "The option can be repeated.",
            rich_help_panel="Evidence",
        ),
    ] = None,
    sweeps: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_SWEEPS,
            help="Use this many sweeps in each restart of simulated annealing. Without --sweeps "
            "and --restarts, the most probable state is found exactly if that is quick, and "
            "otherwise by annealing.",
            rich_help_panel="Most probable state",
            metavar="N",
        ),
    ] = None,
    restarts: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Use this many independent restarts of simulated annealing. Like --sweeps, this "
            "turns off the exact search.",
            rich_help_panel="Most probable state",
            metavar="N",
        ),
    ] = None,
) -> None:
    """Estimate the marginals and log Z of a model, and find its most probable state."""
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
            announce(f"solving by {title_of(method)}")
            record, problem = by_name(model, clamp, method, key, starts, temperature, max_steps)
        elif not only_cut:
            record, problem = chosen_by_auto(model, clamp, key, temperature, budget, announce)
        announce("searching for the most probable state")
        best: Best = jax.device_get(search())
        if best.is_exact and not best.is_allowed:
            raise ValueError(IMPOSSIBLE)
        if record:
            rows = zip(np.asarray(record["marginals"]), source.coding, strict=True)
            record["marginals"] = [row[: len(labels)] for row, labels in rows]
        record = _of_best(model, best, max_cut) | record
        record |= {"names": source.names, "coding": source.coding}
        if ais:
            announce("estimating log Z by annealed importance sampling")
            conditions: Any = {"temperature": temperature, "clamp": clamp}
            record["ais"] = annealed_importance_sampling(model, key, **conditions)
    if as_json:
        print(to_json(record))
    else:
        show(record, model, temperature)
    if not only_cut:
        _qualify(record, problem, is_symmetric(model, clamp))
    elif not best.is_exact and best.n_hits == 1:
        flag = "--budget" if sweeps is None else "--sweeps"
        say(f"Note: Only one restart found this cut. Raise {flag} to search for a larger one.")


def _note_unused_flags(context: typer.Context, method: str, only_cut: bool) -> None:
    def has(*names: str) -> bool:
        return any(is_given(context, name) for name in names)

    if method != "auto" and has("budget"):
        say(
            f"Note: --budget has no effect on --method {method}. It applies to --method auto, and "
            "other methods use --starts and --max-steps."
        )
    if method == "auto" and has("starts", "max_steps"):
        say(
            "Note: --starts and --max-steps have no effect on --method auto, which uses --budget "
            "instead."
        )
    if only_cut and has("temperature"):
        say(
            "Note: --temperature does not change the maximum cut. To get marginals as well, add "
            "--method auto."
        )
    if only_cut and has("sweeps") and has("budget"):
        say("Note: --sweeps sets the length of the search, so --budget has no effect.")


def _of_best(model: Any, best: Best, with_cut: bool) -> dict[str, Any]:
    """Return the entries of the report that describe the most probable state found."""
    log_weight, cut = weigh(model, best.state, with_cut) if best.is_allowed else (-np.inf, None)
    record: dict[str, Any] = {"cut": cut} if with_cut else {}
    record |= {"state": best.state if best.is_allowed else None, "state_is_exact": best.is_exact}
    record["log_weight"] = log_weight
    if not best.is_exact:
        record |= {"n_sweeps": best.n_sweeps, "n_restarts": len(best.log_weights)}
        record["n_hits"] = best.n_hits if best.is_allowed else 0
    return record


def _qualify(record: dict[str, Any], problem: str | None, symmetric: bool) -> None:
    """Print any caveats about the marginals and log Z, and exit with 1 if the run failed."""
    if symmetric:
        say(
            "Note: The model has no fields, so it is symmetric under flipping all spins, and each "
            "marginal is exactly one half. Clamp a spin with --given to see how the others depend "
            "on it."
        )
    figures = "log Z" if symmetric else "the marginals and log Z"
    if problem:
        say(f"Error: The run did not converge, so do not trust {figures}. {problem}")
        raise typer.Exit(1)
    if record.get("n_solutions", 0) > 1:
        say(
            f"Warning: The method found {record['n_solutions']} distinct solutions. Only the best "
            f"one was used for {figures}, so the probability of the other modes is left out."
        )
