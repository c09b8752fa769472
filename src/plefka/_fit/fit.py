"""The front door: from data to a model."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._data.alignment import Alignment
from .._data.table import CategoricalTable, listed_pairs
from .._support.arrays import float_dtype, is_concrete
from .._support.checks import warn
from .._support.device import explicit_mesh, is_sharded, on_any_mesh, on_automatic_axes
from .._support.progress import listening
from .data.inputs import Inputs, as_inputs
from .data.rows import Rows
from .data.trials import as_transitions
from .diagnostics.generated import as_warning
from .diagnostics.observed import observe
from .diagnostics.warnings import complete_rows_only, data_warnings, no_root
from .kinds.categorical import CATEGORICAL
from .kinds.kind import Degeneracies, Kind
from .kinds.kinetic import KINETIC
from .methods.estimate import Estimate, FitOptions
from .methods.table import (
    check_method,
    check_size,
    kind_for,
    kind_of,
    make_options,
    method_for,
    run,
)
from .result import Fit, make_fit
from .selection.choose import Choice, choose, on_its_edges, select_l1


@on_automatic_axes
def fit(
    data: Any,
    method: str = "auto",
    *,
    categorical: bool = False,
    key: PRNGKeyArray | None = None,
    pseudocount: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    l1: ArrayLike | str | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    ordinal: bool = False,
    gamma: ArrayLike | None = None,
    rule: str | None = None,
    refit: bool = False,
    trials: ArrayLike | None = None,
    block_length: int | None = None,
) -> Fit:
    """Fit an Ising model to binary data, or a model with more states to categories or ratings.

    Named methods are unregularised unless asked, and work under `jit`, `vmap` and `grad`.
    Concrete singular data raises `ValueError`; under a trace it gives NaN, not `converged`.
    A method that draws missing cells has no derivative if there are any, and fails in the same way.

    Args:
        data: Samples as rows, in an array, a DataFrame, a sparse matrix or a table from
            `io.read_table`; or `Moments`. In each column the larger of two values becomes +1.
            NaN is a missing cell.
        method: "auto", which chooses on held-out rows and checks what the model generates; a closed
            form: "independent", "nmf", "tap", "bethe", "sessak-monasson"; Kappen and Rodríguez's
            "weiss-lsq" or "tap-lsq"; "pseudolikelihood"; IsingFit's "elasso";
            or maximum likelihood: "exact" (to 24 spins), "monte-carlo"; or "k-pairwise", which
            gives a `KPairwise` model that also matches the distribution of the number of +1.
            Rows in time order give a `KineticIsing` by "kinetic-likelihood", "kinetic-nmf",
            "kinetic-tap" or "kinetic-gaussian"; "kinetic" chooses on held-out blocks of time.
        categorical: Each column's values are its states, and the model is a `Potts` in the
            zero-sum gauge, by "auto", "independent", "nmf", "pseudolikelihood" or "monte-carlo". An
            alignment, or a table that was read as categorical, implies it.
        key: For "auto", "monte-carlo", "k-pairwise" and missing cells; fixed by default.
        pseudocount: The share, below 1, of uniformly random samples mixed into the data.
        l2: Adds l2/2 Σ_{i<j} Wᵢⱼ² to the mean loss of "pseudolikelihood" or of maximum likelihood.
        l1: Adds l1 Σ_{i<j} |Wᵢⱼ| to that of "pseudolikelihood". "ebic" selects the edges by the
            extended BIC along a path of such penalties, and fits them without one. It runs eagerly.
        weights: How many times each row counts, of shape `(rows,)`; or its share. An alignment
            gets its `sequence_weights` by default.
        mask: Symmetric booleans of shape `(n, n)`, true where a coupling is allowed.
        tol: The gradient at which an iterative method stops; by default it follows the dtype.
        ordinal: The values are ratings, and each pair has one signed coupling. The model has
            `Discrete` units, by "auto", "independent" or "pseudolikelihood".
        gamma: For "elasso", the weight of the extension of the BIC; 0.25 by default.
        rule: For "elasso", "and" (the default) keeps an edge that both ends select; "or", either.
        refit: Fit the edges that `l1` or "elasso" selects again, by maximum likelihood, or for
            ratings by pseudolikelihood. It runs eagerly.
        trials: For a kinetic fit, a label for each row; no transition crosses a change of label.
            `data` may instead be a list of trials, or have them on a first axis.
        block_length: How many consecutive rows are held out or resampled together. By default it
            follows the rows' autocorrelation; 1 takes them to be independent.
    """
    settings = {
        "key": key,
        "pseudocount": pseudocount,
        "l2": l2,
        "l1": l1,
        "mask": mask,
        "tol": tol,
        "gamma": gamma,
        "rule": rule,
    }
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    if categorical and ordinal:
        raise ValueError("The columns are either categorical or ordinal. Leave one of them out.")
    categorical = categorical or (isinstance(data, CategoricalTable) and not ordinal)
    kind = kind_for(categorical, ordinal, method)
    if trials is not None and kind is not KINETIC:
        raise ValueError("trials is for rows in time order. Use the method 'kinetic', or omit it.")
    check_method(kind, method, given)
    check_refit(refit, kind, method, l1)
    if isinstance(data, jax.core.Tracer) and explicit_mesh(data):
        again: Any = functools.partial(fit, categorical=categorical, ordinal=ordinal, refit=refit)
        given |= {"block_length": block_length, "trials": trials}
        return on_any_mesh(lambda data, weights: again(data, method, weights=weights, **given))(
            data, weights
        )
    if isinstance(data, Alignment):  # before its weights, whose time is quadratic in the rows
        largest = "pseudolikelihood" if method == "auto" else method
        shape = len(data.names), len(data.coding[0])
        check_size(kind, largest, shape, float_dtype(weights))
    if kind is KINETIC:
        inputs = as_transitions(data, weights, trials=trials)
    else:
        inputs = as_inputs(data, weights, categorical=categorical, ordinal=ordinal)
    if method == "elasso" and inputs.table is not None and inputs.table.n_missing:
        note = complete_rows_only(inputs.table)
        warn(f"{note} The method pseudolikelihood with l1='ebic' uses every cell.")
        inputs = inputs._replace(notes=(*inputs.notes, note))
    # Only a choice among models depends on how much the rows are worth.
    if method in (kind.auto, "elasso") or isinstance(l1, str) or block_length is not None:
        inputs = inputs.with_memory(block_length)
    with listening():
        if isinstance(l1, str):
            choice = select_l1(inputs, method, given)
        elif method == kind.auto:
            choice = choose(inputs, given)
        else:
            choice = Choice(method, make_options(inputs, method, **given), "")
        choice = _finished(inputs, choice)
        if refit or isinstance(l1, str):
            likeliest = kind.most_likely(inputs.data) if refit else None
            choice = _finished(inputs, on_its_edges(inputs, choice, likeliest))
    model, estimate = choice.outcome
    found = make_fit(model, estimate, inputs, choice.method, choice.options, choice.reason)
    if choice.warning:
        warn(as_warning(choice.warning))
    if isinstance(inputs.data, Rows) and is_concrete((found, inputs.data)):
        return _with_warnings(found, inputs, choice)
    return found


def _with_warnings(found: Fit, inputs: Inputs, choice: Choice) -> Fit:
    """Keep the warnings about the rows, and what is needed to check the model's samples later."""
    kind, warnings = kind_of(inputs.data), [as_warning(choice.warning)] if choice.warning else []
    if is_sharded(inputs.rows.cells) and not choice.is_checked:
        return found  # the checks would gather the rows' weights, so they are left to `assess`
    if inputs.measured is None:  # a full measurement could take as long as a named method
        inputs = inputs.with_memory(None, roughly=True)
    if not inputs.is_alignment:  # which always has too few rows, and letters that never meet
        # Degenerate rows would have driven an unregularised likelihood to large couplings.
        is_sound = _is_unbounded(inputs, found.method, choice.options) and not _is_large(
            kind, kind.parts(found.model)[0]
        )
        warnings += data_warnings(found, inputs, Degeneracies((), ()) if is_sound else None)
    found = dataclasses.replace(found, _warnings=tuple(warnings))
    if choice.is_checked or found.method == kind.independent:
        return found
    centres, *rest = observe(found.model, inputs, choice.options.key)
    return dataclasses.replace(
        found, _centres=inputs.scalar(centres), _unchecked=inputs.scalar(np.array(rest))
    )


def _is_unbounded(inputs: Inputs, method: str, options: FitOptions) -> bool:
    is_likelihood = method_for(inputs.data, method).penalties and options.l1 is None
    return bool(is_likelihood) and float(options.pseudocount) == 0 == float(options.l2)


def _is_large(kind: Kind, couplings: Any) -> bool:
    return np.abs(np.asarray(couplings)).max() > kind.small_coupling


def check_refit(refit: bool, kind: Kind, method: str, l1: Any) -> None:
    """Refuse a refit of what has no selected edges."""
    if refit and kind is CATEGORICAL:
        raise ValueError("refit is for a sparse network, and a categorical fit selects no edges.")
    if refit and l1 is None and method != "elasso":
        raise ValueError("refit is for a sparse network. Add l1, or use the method 'elasso'.")


def _finished(inputs: Inputs, choice: Choice) -> Choice:
    """Run the method, unless that has been done, and check the outcome."""
    method, options, valid = choice.method, choice.options, inputs.valid
    if options.traced and method_for(inputs.data, method).penalties:
        penalties = options.pseudocount + options.l2 + (0 if options.l1 is None else options.l1)
        valid = valid & ((penalties > 0) | kind_of(inputs.data).has_maximum(inputs, options))
    model, estimate = choice.outcome or run(method, inputs.data, options, valid)
    if is_concrete(estimate):
        _check_outcome(inputs, method, options, estimate)
    return choice._replace(outcome=(model, estimate))


def _check_outcome(inputs: Inputs, method: str, options: FitOptions, estimate: Estimate) -> None:
    """Raise if concrete data was singular for the method, and warn if the fit is unreliable."""
    kind, singular = kind_of(inputs.data), np.isnan(estimate.residual)
    # A likelihood with no maximum flattens out, so its optimiser reports success.
    if _is_unbounded(inputs, method, options) and _is_large(kind, estimate.couplings):
        found = kind.degeneracies(inputs, np.asarray(options.mask))
        singular |= len(found.duplicates) > 0 or found.few_rows
        if len(found.unseen) and not singular:
            pairs = listed_pairs(inputs.names, found.unseen, 3)
            warn(
                f"Two values {kind.never_together} in {pairs}, so that coupling is as large as "
                "the tolerance makes it. Add a pseudocount or l2."
            )
    if singular:
        raise ValueError(
            f"The data is singular for method {method!r}: {kind.why_singular(inputs)} "
            f"(--pseudocount), or use the method {kind.auto!r}."
        )
    if kind.is_directed and np.asarray(estimate.rootless):
        warn(no_root(kind, method, estimate.rootless))
    estimate.warn_unless_converged(method)
