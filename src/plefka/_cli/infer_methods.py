"""The methods by which `plefka infer` computes the marginals and log Z.

`chosen_by_auto` and `by_name` each return the entries of the report, and a message that says what
to do if the run did not converge. The message is None if it converged.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._free_energy.adaptive_tap.free_energy import AdaptiveTAP
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.bethe.free_energy import Bethe
from .._free_energy.bethe.tree_reweighted import TreeReweighted
from .._free_energy.exact import Exact
from .._free_energy.kikuchi.free_energy import Kikuchi
from .._free_energy.plefka import TAP, Plefka, Weiss
from .._infer.infer import answer, is_symmetric
from .._infer.minima import distinct
from .._infer.starts import solve_starts
from .._models.model import AbstractModel
from .._solve.solution import Solution
from .._solve.solve import solve
from .._solve.status import Status
from ..units._clamp import Clamp
from .console import say

_METHODS = {"weiss": Weiss, "tap": TAP, "bethe": Bethe, "adaptive-tap": AdaptiveTAP, "exact": Exact}
_METHODS |= {"tree-reweighted": TreeReweighted, "kikuchi": Kikuchi}
NAMES = f"auto, {', '.join(_METHODS)}, or plefka-3 to plefka-9"
# The keys are the values of --method, and the further names that `Answer.method` can have.
_TITLES = {
    "weiss": "naive mean field",
    "tap": "TAP",
    "bethe": "belief propagation",
    "adaptive-tap": "adaptive TAP",
    "exact": "exact summation",
    "tree-reweighted": "tree-reweighted belief propagation",
    "kikuchi": "Kikuchi's cluster variation method",
    "mixture of weiss": "a mixture of naive mean-field solutions",
    "sampling": "sampling by parallel tempering",
    "symmetry": "spin-flip symmetry for the marginals, and an estimate for log Z",
}
_REMEDIES = {
    Status.OUTSIDE_VALIDITY: "The couplings are too strong for this method. Use --method auto.",
    Status.NOT_FINITE: (
        "The free energy is not finite, probably because zeros in the model forbid some states. "
        "Use --method auto."
    ),
}
_TOL = 1e-3
# The number of starts is lowered if one step of all of them would exceed _WORK multiplications.
_STARTS, _WORK = 64, 2e6
# The cost of one step, in matrix-vector products, or for adaptive TAP in matrix-matrix products.
_COST = {"bethe": 20, "kikuchi": 1000, "adaptive-tap": 1 / 8}


def chosen_by_auto(
    model: AbstractModel,
    clamp: Clamp,
    key: PRNGKeyArray,
    temperature: float,
    budget: float,
    announce: Callable[[str], Any],
) -> tuple[dict[str, Any], str | None]:
    """Run `--method auto`, which is the library's `infer`."""
    found = answer(model, key, temperature, clamp, budget, _TOL, True, announce)
    status = Status.OUT_OF_STEPS if found.doubt else Status.CONVERGED
    outcome = {"method": found.method, "converged": not found.doubt, "status": status.name.lower()}
    figures = ("log_z", "marginals", "error", "log_z_error", "log_z_bounds")
    return outcome | {name: getattr(found, name) for name in figures}, found.doubt


def by_name(
    model: AbstractModel,
    clamp: Clamp,
    method: str,
    key: PRNGKeyArray,
    starts: int | None,
    temperature: float,
    max_steps: int,
) -> tuple[dict[str, Any], str | None]:
    """Solve the named free energy from many starting points, and report the best solution."""
    options = {"temperature": temperature, "clamp": clamp, "max_steps": max_steps}
    tried = _solutions(model, method, key, starts, options)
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
    if is_symmetric(model, clamp):  # each solution has a mirror image of the same weight
        record |= {"marginals": np.full(best.log_marginals.shape, 0.5), "error": 0.0}
    if not found:
        say(
            f"Note: The solver for {title_of(method)} did not converge from any starting point "
            f"({len(tried.status):,} tried)."
        )
    return record, None if found else _REMEDIES.get(
        status, "Raise --max-steps, or use --method auto."
    )


def free_energy_named(method: str) -> AbstractFreeEnergy:
    """Return the free energy for a value of `--method`, or raise an error if there is none."""
    if method in _METHODS:
        return _METHODS[method]()
    if method.startswith("plefka-") and method[7:].isdecimal():
        return Plefka(int(method[7:]))
    raise ValueError(f"There is no method {method!r}. Set --method to one of {NAMES}.")


def title_of(method: str) -> str:
    """Return the name of a method in words, for the report and for messages."""
    if method.startswith("plefka-"):
        return f"Plefka's expansion to order {method[7:]}"
    first, comma, rest = method.partition(",")  # as in "bethe, conditioned on 3 units"
    return _TITLES.get(first, first) + comma + rest


def _solutions(
    model: Any, method: str, key: Any, starts: int | None, options: dict[str, Any]
) -> Solution:
    """Return the solution from each starting point, whether or not it converged."""
    free_energy = free_energy_named(method)
    if method == "exact":
        return jax.tree.map(lambda x: x[None], solve(model, free_energy, **options))
    dense = method == "adaptive-tap" or getattr(free_energy, "order", 0) > 2
    work = model.fields.size**3 if dense else model.product_cost + model.fields.size
    work = max(1, int(work * _COST.get(method, 1)))
    starts = 1 if method == "tree-reweighted" else starts  # its minimum is unique
    starts = starts or int(np.clip(_WORK // work, 1, _STARTS))
    return solve_starts(model, free_energy, key, starts, **options)
