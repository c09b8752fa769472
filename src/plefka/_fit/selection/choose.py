"""Model selection by cross-validation or by the extended BIC. None of it can be traced."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._support.arrays import is_concrete
from ..._support.checks import as_mask
from ..._support.device import is_sharded
from ..._support.options import option
from ..._support.progress import tell
from ..data.inputs import Inputs
from ..data.rows import LARGE, Fold, Rows, Spins
from ..data.scores import Scores
from ..diagnostics.generated import how_unlike
from ..diagnostics.observed import observe
from ..kinds.binary import MAX_EXACT
from ..kinds.kind import Candidate
from ..methods.estimate import FitOptions
from ..methods.table import EBIC_GAMMA, kind_of, make_options, method_for, run, takes_mask
from ..methods.titles import method_title
from .held_out import cross_validate, make_folds

_ROUGH = 1e-4  # This tolerance is tight enough to rank the penalties.
# The ratio between successive L2 penalties, and the limits of l2 times the number of rows.
_STEP, _WEAKEST, _STRONGEST = 4, 0.25, 2**24
_WEAKEST_IF_LARGE = 16
_L1_STEP = 10**0.1
_MAX_SAMPLED = 120  # Up to this many spins, Monte Carlo maximum likelihood takes only minutes.


class Choice(NamedTuple):
    """A chosen method, its options, the reason for the choice, and its outcome once it has run."""

    method: str
    options: FitOptions
    reason: str
    outcome: Any = None
    warning: str | None = None
    is_checked: bool = False  # whether the model's samples have been compared with the rows


def choose(inputs: Inputs, given: dict[str, Any]) -> Choice:
    """Choose a method and its regularisation by cross-validation. This is the method "auto".

    Any regularisation in `given` is kept, and only the methods that accept it are compared.
    """
    _check_eager(
        inputs, given, f"The method {kind_of(inputs.data).auto!r}", "Name a method instead"
    )
    if not isinstance(inputs.data, Rows):
        return _by_rule(inputs, given)
    rows, kind, size = inputs.data, kind_of(inputs.data), inputs.data.counts.sum()
    candidates = [
        x._replace(values=()) if x.option in given else x for x in kind.candidates(rows, given)
    ]
    (iterative,) = (x for x in candidates if x.option == "l2")
    if given.keys() & method_for(rows, iterative.method).penalties:
        candidates = [iterative]
    smoothing = ". The pseudocount is equivalent to adding one uniformly random row"
    if "pseudocount" in given:
        smoothing = f". Every candidate had a pseudocount of {given['pseudocount']:g}"
    # A pseudocount of one row keeps the parameters finite for constant columns, and for pairs and
    # levels that do not occur in a fold.
    given = {"pseudocount": 1 / (size + 1)} | _without_constant_columns(inputs, given)
    options = make_options(inputs, iterative.method, **given)
    candidates = [x for x in candidates if takes_mask(method_for(rows, x.method), options.mask)]
    folds = make_folds(inputs, options.key)
    if size < 5 or not folds:
        reason = "No couplings were fitted, because there are too few rows for cross-validation"
        plain = options._replace(l2=inputs.scalar(0), l1=None, start=None)
        return Choice(kind.independent, plain, reason)

    trials = [_best_along(inputs, candidate, folds, given) for candidate in candidates]
    trials.sort(key=lambda trial: -trial[0])
    scores = ", ".join(f"{score:.5f} for {method_title(method)}" for score, method, _ in trials)
    where = "in 5-fold cross-validation" if len(folds) > 1 else "on a held-out fifth of the rows"
    title, tuning = method_title(trials[0][1]), ""
    winner = next(x for x in candidates if x.method == trials[0][1])
    if winner.values:
        tuned = "L2 penalty" if winner.option == "l2" else "pseudocount"
        tuning = f". Its {tuned} was chosen by the same score"
        smoothing = smoothing if winner.option == "l2" else ""
    reason = (
        f"{title[0].upper()}{title[1:]} had the highest {kind.measure(rows)} per row {where} "
        f"({scores}){tuning}{smoothing}"
    )
    if (length := inputs.memory.block_length) > 1:
        reason += f". Rows were held out in blocks of {length:,}"
    first = _checked(inputs, *trials[0][1:], reason)
    if first.warning is None:
        return first
    reason += (
        f". However, that model was rejected: {first.warning}. The first alternative whose samples "
        "resemble the data was fitted by "
    )
    others = (
        _checked(inputs, method, settings, reason + method_title(method))
        for method, settings in _fallbacks(inputs, given, trials, first)
    )
    return next((x for x in others if x.warning is None and x.outcome[1].converged), first)


def _checked(inputs: Inputs, method: str, options: FitOptions, reason: str) -> Choice:
    """Fit all the rows by a method, and compare samples from the model with the data."""
    model, estimate = run(method, inputs.data, options, inputs.valid)
    tell(f"checking that the fit by {method_title(method)} reproduces the data")
    checkable = np.isfinite(estimate.residual) and method != "independent"
    if not checkable or kind_of(inputs.data).is_directed:
        return Choice(method, options, reason, (model, estimate))
    fault = how_unlike(model, observe(model, inputs, options.key), options.key)
    return Choice(method, options, reason, (model, estimate), fault, is_checked=True)


def _fallbacks(
    inputs: Inputs,
    given: dict[str, Any],
    trials: list[tuple[float, str, FitOptions]],
    first: Choice,
) -> Iterator[tuple[str, FitOptions]]:
    """Yield the methods to try if the best-scoring model does not reproduce the data.

    Maximum likelihood comes first, if it is affordable. Then come the other candidates that scored
    higher than the independent model.
    """
    rows: Any = inputs.data
    likeliest = kind_of(rows).most_likely(rows)
    if likeliest and rows.shape[0] <= _MAX_SAMPLED and "l1" not in given:
        # Each pair counts twice in a pseudolikelihood, so half the penalty is equivalent here.
        tuned = float(next(x.l2 for *_, x in trials if x.start is not None))
        for l2 in [given["l2"]] if "l2" in given else [tuned / 2, tuned / 32]:
            settings = {name: x for name, x in given.items() if name != "tol"} | {"l2": l2}
            options = make_options(inputs, likeliest, **settings)
            yield likeliest, options.starting_from(first.outcome[0])
    for _, method, options in itertools.takewhile(lambda x: x[1] != "independent", trials[1:]):
        yield method, options


def _best_along(
    inputs: Inputs, candidate: Candidate, folds: list[Fold], given: dict[str, Any]
) -> tuple[float, str, FitOptions]:
    """Tune the option of a candidate, and return the best score, the method and its options.

    The search stops when the score stops rising. Each fit starts from the best fit so far.
    """
    method, tuned, values = candidate
    words = "an L2 penalty" if tuned == "l2" else "a pseudocount"
    options = make_options(inputs, method, **given)
    rough, rows = inputs.scalar(max(_ROUGH, float(options.tol))), folds[0].train
    best: tuple[float, FitOptions, Any] = (-np.inf, options, None)

    def improves(value: float) -> bool:
        nonlocal best
        tell(f"cross-validating {method_title(method)} with {words} of {float(value):.3g}")
        trial = options._replace(**{tuned: inputs.scalar(value)})  # type: ignore[arg-type]
        score, models = cross_validate(method, folds, trial._replace(tol=rough), best[2])
        if better := score > best[0] + 1e-6:
            best = score, trial.starting_from(models[0]), models
        return better

    if not isinstance(values, int):
        all(map(improves, values or [given[tuned]]))
        return best[0], method, best[1]
    row, is_large = 1 / float(inputs.weights.sum()), rows.cost > LARGE
    powers = np.arange(1.0, 20)
    weaker, stronger = values / _STEP**powers, values * _STEP**powers
    improves(values * row)
    all(map(improves, row * weaker[weaker >= (_WEAKEST_IF_LARGE if is_large else _WEAKEST)]))
    if float(best[1].l2) > 0.5 * values * row:
        all(map(improves, row * stronger[stronger <= _STRONGEST]))
    # With many columns, half a step in the penalty can gain several nats per row.
    if method == "pseudolikelihood" and not is_large and best[2] is not None:
        middle = float(best[1].l2)
        any(map(improves, (2 * middle, middle / 2)))
    return best[0], method, best[1]


def _without_constant_columns(inputs: Inputs, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with a mask that forbids any coupling to a constant column.

    A pseudocount would otherwise create such couplings, because constant columns vary only in its
    random rows, and so appear to vary together.
    """
    rows = inputs.data
    if not isinstance(rows, Spins | Scores):
        return given
    cells = rows.cells if is_sharded(rows.cells) else np.asarray(rows.cells)
    counted = np.asarray(rows.weights)[..., None] > 0
    states = (-1, 1) if isinstance(rows, Spins) else range(1, len(rows.values) + 1)
    varies = np.sum([((cells == x) & counted).any(axis=(0, 1)) for x in states], axis=0) > 1
    if varies.all():
        return given
    return given | {"mask": as_mask(given.get("mask"), len(varies)) & np.outer(varies, varies)}


def _by_rule(inputs: Inputs, given: dict[str, Any]) -> Choice:
    """Choose a method for `Moments`, which have no rows to hold out, by the number of spins."""
    n, size = len(inputs.names), inputs.n_samples
    method = "exact" if n <= MAX_EXACT else "monte-carlo"
    if size is not None:
        given = {"pseudocount": 1 / (float(size) + 1), "l2": 1 / float(size)} | given
    reason = (
        "Moments have no rows for cross-validation, so the method is exact maximum likelihood up "
        f"to {MAX_EXACT} spins, and Monte Carlo maximum likelihood beyond that"
    )
    return Choice(method, make_options(inputs, method, **given), reason)


def select_l1(inputs: Inputs, method: str, given: dict[str, Any]) -> Choice:
    """Return the L1-penalised fit whose network has the lowest extended BIC.

    The path of penalties starts at the empty network. Each network is scored after `on_its_edges`
    has refitted it without the penalty. If the penalised fit itself were scored, a weaker penalty
    would score higher simply by shrinking less, and would bring in false edges.
    """
    _check_eager(inputs, given, "l1='ebic'", "Pass a number for l1 instead")
    if given["l1"] != "ebic":
        raise ValueError(
            f"{option('l1')} is {given['l1']!r}. Pass a number, or 'ebic' to select the penalty by "
            "the extended BIC."
        )
    if method == "auto":
        given = _without_constant_columns(inputs, given)
    options = make_options(
        inputs, "pseudolikelihood" if method == "auto" else method, **given | {"l1": 1}
    )
    rows, n = inputs.data, len(inputs.names)
    assert isinstance(rows, Rows)
    size = rows.counts.sum()
    if method == "auto" and "pseudocount" not in given:
        options = options._replace(pseudocount=inputs.scalar(1 / (size + 1)))
    everything, effective = Fold(rows, rows), size / inputs.memory.time_of_pairs
    kind = kind_of(rows)
    empty = max(np.max(kind.steepest(rows) * np.asarray(options.mask)), 1e-6)
    # The criterion sums the EBICs of all the regressions, and each edge is a parameter of two.
    price = 2 * (np.log(effective) + 2 * EBIC_GAMMA * np.log(max(n - 1, 1)))
    rough = inputs.scalar(max(_ROUGH, float(options.tol)))

    def ebic(lasso: Choice, edges: np.ndarray) -> float:
        roughly = lasso._replace(options=lasso.options._replace(tol=rough))
        score = kind.score(on_its_edges(inputs, roughly).outcome[0], everything, pseudo=True)
        return price * edges.sum() / 2 - 2 * effective * score

    best: list[Choice] = []  # the penalised fits that give the best network so far
    least, since_best, scores, model = np.inf, 0, {}, options.start
    for l1 in empty / _L1_STEP ** np.arange(31):
        settings = options._replace(l1=inputs.scalar(l1), start=model)
        outcome = run("pseudolikelihood", rows, settings, inputs.valid)
        lasso, model = Choice("pseudolikelihood", settings, "", outcome), outcome[0]
        edges = np.asarray(outcome[1].couplings) != 0
        if (name := edges.tobytes()) not in scores:
            scores[name] = ebic(lasso, edges)
        if not best or scores[name] < least:
            least, since_best, best = np.fmin(scores[name], least), 0, [lasso]
        elif scores[name] == least:
            since_best, best = 0, [*best, lasso]
        elif (since_best := since_best + 1) == 8:
            break
    # Take the middle of the range of penalties that give this network. Bootstrap resamples select
    # their edges with this penalty, and at either end half of them would gain or lose an edge.
    reason = (
        f"This network has the lowest extended BIC (EBIC, with γ = {EBIC_GAMMA}) along a path of "
        "L1 penalties"
    )
    return best[len(best) // 2]._replace(reason=reason)


def _check_eager(inputs: Inputs, given: dict[str, Any], what: str, remedy: str) -> None:
    if not is_concrete((inputs.data, given)):
        raise ValueError(
            f"{what} makes decisions from intermediate fits, so it cannot be traced by jit, vmap "
            f"or grad. {remedy}."
        )


def on_its_edges(inputs: Inputs, sparse: Choice, method: str | None = None) -> Choice:
    """Refit the edges of a finished sparse fit without the L1 penalty, to undo its shrinkage.

    By default, `method` is the method that selected the edges.
    """
    _check_eager(inputs, {"model": sparse.outcome}, "refit", "Pass the edges as a mask instead")
    (model, estimate), options = sparse.outcome, sparse.options
    method, edges = method or sparse.method, np.asarray(estimate.couplings) != 0
    pseudocount = max(float(options.pseudocount), 1 / (float(inputs.weights.sum()) + 1))
    settings = {"key": options.key, "pseudocount": pseudocount, "l2": options.l2}
    ready = make_options(inputs, method, mask=edges, **settings)
    if method == sparse.method:  # A zero penalty reuses the code compiled for the sparse fit.
        ready = ready._replace(l1=inputs.scalar(0), tol=options.tol)
    outcome = run(method, inputs.data, ready.starting_from(model), inputs.valid)
    count = edges.sum() // (1 if kind_of(inputs.data).is_directed else 2)
    reason = f"The selected edges ({count:,} in all) were refitted without the L1 penalty"
    reason = f"{sparse.reason}. {reason}" if sparse.reason else reason
    return Choice(method, ready._replace(selector=(sparse.method, options)), reason, outcome)
