"""The table of fitting methods, the checks of their options, and the function that runs them."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._models.k_pairwise import spin_model
from ..._support.arrays import concrete, is_concrete
from ..._support.checks import check_key, check_non_negative, check_scalar
from ..._support.memory import check_device_memory
from ..._support.options import in_command, option
from ..._support.progress import begin_steps
from ..._support.threads import thread_count
from ..data.inputs import Inputs
from ..data.moments import Moments
from ..data.rows import LARGE, Rows, Spins, filled_moments, moments_of
from ..data.scores import Scores
from ..data.states import States
from ..data.transitions import Transitions
from ..kinds import categorical, ordinal
from ..kinds.binary import BINARY
from ..kinds.categorical import CATEGORICAL
from ..kinds.kind import Kind
from ..kinds.kinetic import KINETIC
from ..kinds.ordinal import ORDINAL
from . import closed_forms, kinetic_closed_forms, ordinal_pseudolikelihood, potts_pseudolikelihood
from .elasso import elasso
from .estimate import Estimate, FitOptions, Method
from .exact import MAX_SPINS, exact
from .imputation import copies_for, without_derivatives
from .kinetic_likelihood import likelihood
from .least_squares import tap_lsq, weiss_lsq
from .masks import COMPLETE, FOREST, GENERAL, GROUPS, shape_of
from .monte_carlo.categories import potts
from .monte_carlo.spins import k_pairwise, pairwise
from .pseudolikelihood import pseudolikelihood
from .titles import method_title

EBIC_GAMMA = 0.25


def _potts(run: Any, copies: int, **more: Any) -> Method:
    """Return a Potts method that stores about `copies` arrays the size of the couplings."""
    return Method(run, reads=Rows, footprint=lambda n: (copies * n + 10_000) * n, **more)


def _sampling(run: Any, **more: Any) -> Method:
    """Return a Boltzmann learning method, whose tolerance is in standard errors."""
    method = Method(run, ("l2",), (1, 1), lambda n: 30 * n**2 + 2e5 * n)
    return method._replace(draws_gaps=True, samples=True, **more)


_KINDS: dict[type, Kind] = {
    Moments: BINARY,
    Spins: BINARY,
    Scores: ORDINAL,
    States: CATEGORICAL,
    Transitions: KINETIC,
}
METHODS: dict[Kind, dict[str, Method]] = {
    BINARY: {
        "independent": Method(closed_forms.independent),
        "nmf": Method(closed_forms.nmf, inverts=True, masks=(GROUPS, FOREST, GENERAL)),
        "tap": Method(closed_forms.tap, inverts=True, masks=(GROUPS,)),
        "weiss-lsq": Method(weiss_lsq, tolerances=(2e-5, 1e-11), masks=(GROUPS,)),
        "tap-lsq": Method(tap_lsq, tolerances=(1e-5, 1e-10), footprint=lambda n: 60 * n**2),
        "bethe": Method(closed_forms.bethe, inverts=True, masks=(GROUPS, FOREST)),
        "sessak-monasson": Method(closed_forms.sessak_monasson, inverts=True, masks=(GROUPS,)),
        "pseudolikelihood": Method(
            pseudolikelihood,
            ("l2", "l1"),
            (1e-5, 1e-9),
            lambda n: 50 * n**2,
            reads=Rows,
            draws_gaps=True,
        ),
        "elasso": Method(
            elasso, (), (2e-5, 1e-6), lambda n: 6 * n**3 + 2000 * n**2, reads=Rows, selects=True
        ),
        "exact": Method(
            exact,
            ("l2",),
            footprint=lambda n: min(n, MAX_SPINS) ** 4 + 2 ** min(n, MAX_SPINS),
            also_rows="with gaps",
        ),
        "monte-carlo": _sampling(pairwise, also_rows="always"),
        "k-pairwise": _sampling(k_pairwise, also_rows="always", has_potential=True),
    },
    ORDINAL: {
        "independent": Method(ordinal.independent, reads=Rows),
        "pseudolikelihood": Method(
            ordinal_pseudolikelihood.pseudolikelihood,
            ("l2", "l1"),
            (2e-5, 1e-8),
            lambda n: 50 * n**2,
            reads=Rows,
            draws_gaps=True,
        ),
    },
    CATEGORICAL: {
        "independent": _potts(categorical.independent, 2),
        "nmf": _potts(categorical.nmf, 7, masks=(GROUPS, FOREST, GENERAL)),
        "pseudolikelihood": _potts(
            potts_pseudolikelihood.pseudolikelihood,
            40,
            penalties=("l2",),
            tolerances=(1e-5, 1e-9),
            draws_gaps=True,
        ),
        "monte-carlo": _sampling(potts, reads=Rows, footprint=lambda n: (30 * n + 20_000) * n),
    },
    KINETIC: {
        "kinetic-independent": Method(kinetic_closed_forms.independent, reads=Rows),
        "kinetic-nmf": Method(kinetic_closed_forms.nmf, reads=Rows),
        "kinetic-tap": Method(kinetic_closed_forms.tap, reads=Rows),
        "kinetic-gaussian": Method(kinetic_closed_forms.gaussian, reads=Rows),
        "kinetic-likelihood": Method(
            likelihood, ("l2", "l1"), (1e-5, 1e-9), lambda n: 60 * n**2, reads=Rows
        ),
    },
}


def kind_for(categorical: bool, ordinal: bool, method: Any = None) -> Kind:
    """Return the kind of data that these arguments of `fit` specify."""
    if not (isinstance(method, str) and method.startswith(KINETIC.auto)):
        return ORDINAL if ordinal else CATEGORICAL if categorical else BINARY
    if categorical or ordinal:
        name = "ordinal" if ordinal else "categorical"
        raise ValueError(
            f"A kinetic fit needs binary data. Leave out {option(name, True)}, or use a method "
            "that is not kinetic."
        )
    return KINETIC


def kind_of(data: Rows | Moments) -> Kind:
    """Return the `Kind` that handles this data."""
    return next(kind for form, kind in _KINDS.items() if isinstance(data, form))


def method_for(data: Rows | Moments, name: str) -> Method:
    """Return the entry of `METHODS` that has this name, for this kind of data."""
    return METHODS[kind_of(data)][name]


def check_method(kind: Kind, name: str, given: dict[str, Any]) -> None:
    """Raise an error if the method does not suit the data, or does not accept a given option."""
    methods = METHODS[kind]
    if name not in (kind.auto, *methods):
        choices = f"from {kind.auto}, {', '.join(methods)}"
        if others := " or ".join(other.name for other in METHODS if name in METHODS[other]):
            raise ValueError(
                f"The method {name!r} is for {others} data. For {kind.name} data, choose {choices}."
            )
        raise ValueError(f"There is no method {name!r}. Choose {choices}.")
    selects = name in methods and methods[name].selects
    if not selects and any(given.get(x) is not None for x in ("gamma", "rule")):
        raise ValueError(
            f"{option('gamma')} and {option('rule')} apply only to eLasso. Use "
            f"{option('method', 'elasso')}, or leave them out."
        )
    if kind is KINETIC and isinstance(given.get("l1"), str):
        raise ValueError(
            f"{option('l1')} is {given['l1']!r}, but a kinetic fit cannot select the penalty. "
            "Pass a number."
        )
    if kind is KINETIC and name in methods and not methods[name].penalties and "mask" in given:
        raise ValueError(f"The method {name!r} takes no mask. Use method='kinetic-likelihood'.")
    for label in "l2", "l1":
        if given.get(label) is None or np.all(concrete(given[label]) == 0):
            continue
        takers = [x for x, method in methods.items() if label in method.penalties]
        if not takers:
            or_mask = "" if in_command() else " or a mask"
            raise ValueError(
                f"A {kind.name} fit takes no {option(label)}. Use {option('l2')}{or_mask}."
            )
        if name not in (kind.auto, *takers):
            raise ValueError(
                f"The method {name!r} takes no {option(label)}. Regularise it with "
                f"{option('pseudocount')}, or use a method that accepts {option(label)}: "
                f"{', '.join(takers)}."
            )


def takes_mask(method: Method, mask: Any) -> bool:
    """Return whether the method can solve the constrained problem that this mask defines."""
    return not method.masks or shape_of(mask) in (COMPLETE, *method.masks)


def _check_mask(kind: Kind, name: str, mask: Any) -> None:
    if not takes_mask(METHODS[kind][name], mask):
        takers = [x for x, y in METHODS[kind].items() if takes_mask(y, mask) and x != "independent"]
        which = "this mask" if is_concrete(mask) else "a traced mask"
        raise ValueError(
            f"The method {name!r} has no formula for {which}. "
            f"Use a method that supports the mask: auto, {', '.join(takers)}."
        )


def check_size(kind: Kind, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise an error if the fit needs too much memory. `shape` is the shape of the fields."""
    needed = (
        METHODS[kind][name].footprint(math.isqrt(math.prod(kind.coupling_shape(shape))))
        * dtype.itemsize
    )
    job = f"Fitting {kind.units.format(*shape)} by {method_title(name)}"
    check_device_memory(needed, job, kind.if_too_large)


def working_bytes(name: str, rows: Rows) -> tuple[float, float]:
    """Estimate the bytes that a batch of refits shares, and the bytes that each refit needs."""
    method, itemsize = method_for(rows, name), rows.weights.dtype.itemsize
    footprint = method.footprint(math.isqrt(math.prod(kind_of(rows).coupling_shape(rows.shape))))
    # eLasso stores all the rows and their pairwise products. The other methods store one chunk.
    cells, products = (rows.cells.size, rows.cost) if method.selects else (rows.cells[0].size, 0)
    return 1.2 * itemsize * products, itemsize * (footprint + 4 * cells + rows.weights.size)


def threads_for(rows: Rows, bytes_each: float) -> int:
    """Return how many fits of these rows can run in parallel."""
    # Fits of sharded rows communicate between devices. All devices must start these fits in the
    # same order, or they deadlock.
    return 1 if len(rows.cells.sharding.device_set) > 1 else thread_count(bytes_each)


def check_pseudocount(pseudocount: Any) -> None:
    """Raise an error unless the pseudocount is at least 0 and below 1."""
    rule = "at least 0 and below 1. To add k uniformly random rows to N rows, pass k / (N + k)"
    check_scalar(pseudocount, "pseudocount", rule, lambda x: 0 <= x < 1)


def make_options(
    inputs: Inputs,
    name: str,
    *,
    key: Any = None,
    pseudocount: Any = None,
    l2: Any = None,
    l1: Any = None,
    mask: Any = None,
    tol: Any = None,
    gamma: Any = None,
    rule: Any = None,
) -> FitOptions:
    """Check the options and convert them to arrays, using the defaults of the method `name`."""
    kind, method, shape = kind_of(inputs.data), method_for(inputs.data, name), inputs.shape
    if (method.reads is Rows or method.has_potential) and isinstance(inputs.data, Moments):
        raise ValueError(
            f"The method {name!r} needs samples, not Moments. Pass the rows of data, or use a "
            "method that accepts Moments, such as 'tap'."
        )
    for label, value in ("l2", l2), ("l1", l1), ("tol", tol), ("gamma", gamma):
        if value is not None:
            check_non_negative(value, label)
    if pseudocount is not None:
        check_pseudocount(pseudocount)
    if rule not in (None, "and", "or"):
        raise ValueError(f"{option('rule')} is {rule!r}. Choose 'and' or 'or'.")
    gamma, traced = (
        EBIC_GAMMA if gamma is None else gamma,
        not is_concrete((inputs.data, pseudocount, l2, l1, tol)),
    )
    is_long = method.samples or (isinstance(inputs.data, Rows) and inputs.data.cost > LARGE)
    key = jax.random.key(0) if key is None else key
    check_key(key)
    check_size(kind, name, shape, inputs.dtype)
    _check_mask(kind, name, mask := kind.as_mask(mask, shape[0]))
    if method.selects and isinstance(rows := inputs.data, Rows):
        job = f"Running eLasso on {shape[0]:,} columns and {rows.weights.size:,} rows"
        remedy = f"Use {option('method', 'pseudolikelihood')} with {option('l1', 'ebic')} instead."
        check_device_memory(working_bytes(name, rows)[0], job, remedy)
    zeros = (inputs.scalar(np.zeros(part)) for part in (kind.coupling_shape(shape), shape, ()))
    potential = inputs.scalar(np.zeros(shape[0] + 1)) if method.has_potential else None
    return FitOptions(
        inputs.scalar(0 if pseudocount is None else pseudocount),
        inputs.scalar(0 if l2 is None else l2),
        None if l1 is None or concrete(l1) == 0 else inputs.scalar(l1),
        jax.device_put(mask),
        inputs.scalar(method.tolerances[inputs.dtype.itemsize == 8] if tol is None else tol),
        key,
        _build(inputs.data, potential, *zeros) if method.penalties else None,
        traced,
        jnp.array([gamma, rule == "or"], inputs.dtype) if method.selects else None,
        is_long and not traced,
        inputs.scalar(inputs.memory.time_of_pairs) if method.selects else None,
        shape_of(mask) if method.masks else COMPLETE,
        copies_for(inputs.data) if method.penalties and isinstance(inputs.data, Rows) else 1,
    )


def run(
    name: str, data: Rows | Moments, options: FitOptions, valid: Any = True
) -> tuple[Any, Estimate]:
    """Run a method. Return the model, which is NaN for singular data, and the `Estimate`."""
    if options.selector is not None:
        selector, settings = options.selector
        sparse = run(selector, data, settings._replace(pseudocount=options.pseudocount), valid)[1]
        options = options._replace(mask=jnp.abs(sparse.couplings) > 0, selector=None)
        valid = sparse.is_finite
    method = method_for(data, name)
    rows: Any = data if isinstance(data, Rows) and method.needs(data) else None
    extra = () if method.also_rows == "never" else (rows,)
    if method.reads is Moments:
        data = moments_of(data) if rows is None or rows.complete else filled_moments(rows)
    valid = np.asarray(valid) if isinstance(valid, bool) else valid
    options = options._replace(tells=options.tells and is_concrete((data, options)))
    if options.tells:
        begin_steps()
    offset, found = _run(name, data, options, valid, *extra)
    if options.traced and method.draws_gaps and rows is not None and not rows.complete:
        found = without_derivatives(found, rows, ignores_empty_rows=not method.samples)
    return _build(data, found.potential, found.couplings, found.fields, offset), found


def _build(data: Any, potential: Any, couplings: Any, fields: Any, offset: Any) -> Any:
    if potential is None:
        return kind_of(data).build(data, couplings, fields, offset)
    return spin_model(couplings, fields, potential, offset)


@eqx.filter_jit
def _run(
    name: str, data: Any, options: FitOptions, valid: Any, *extra: Any
) -> tuple[Array, Estimate]:
    valid &= options.are_valid
    found, valid = kind_of(data).estimate(method_for(data, name), data, options, valid, *extra)
    return jnp.zeros((), found.fields.dtype), found.nan_unless(valid)
