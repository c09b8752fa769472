"""The `fit` function, which checks the data, runs a method and checks the result."""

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
from .._support.options import in_command, option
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
from .methods.titles import method_title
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

    The default method, "auto", compares several methods by cross-validation, and then checks that
    samples from the chosen model resemble the data. "auto" and "kinetic" cannot run under `jit`,
    `vmap` or `grad`. The other methods can, but categorical or ordinal `data` must not be traced.
    Except for "elasso", these other methods are not regularised unless you set `pseudocount`, `l2`
    or `l1`.

    The methods "pseudolikelihood", "monte-carlo" and "k-pairwise" fill in missing values by
    sampling, so they have no derivative if any value is missing. Differentiating such a fit raises
    `ValueError`, or gives NaN if the data is traced. "elasso" never has a derivative.

    Args:
        data: The samples, with one row per sample and one column per variable. Pass an array, a
            DataFrame, a sparse matrix, a table from `io.read_table`, or `Moments`. In each column
            of binary data, the larger of the two values becomes +1. NaN is a missing value.
        method: The name of the fitting method, or "auto". The methods with a closed-form solution
            are "independent" (no couplings), "nmf" (naive mean field), "tap", "bethe" and
            "sessak-monasson". "weiss-lsq" and "tap-lsq" are the least-squares fits of Kappen and
            Rodríguez (1998). "pseudolikelihood" regresses each column on the others, and "elasso"
            is the sparse estimator of the R package IsingFit. "exact" (up to 24 spins) and
            "monte-carlo" maximise the likelihood. "k-pairwise" gives a `KPairwise` model, which
            also matches the distribution of the number of spins at +1. For rows in time order,
            "kinetic-likelihood", "kinetic-nmf", "kinetic-tap" and "kinetic-gaussian" give a
            `KineticIsing`, and "kinetic" chooses among them by cross-validation.
        categorical: Whether to treat the values of each column as unordered states. The model is
            then a `Potts` in the zero-sum gauge, and the methods are "auto", "independent", "nmf",
            "pseudolikelihood" and "monte-carlo". This is implied if `data` is an alignment, or a
            table that was read as categorical.
        key: The random key for cross-validation, for the Monte Carlo methods and for sampling
            missing values. By default a fixed key is used.
        pseudocount: The fraction of the total weight that is given to uniformly random samples,
            which are mixed into the data to regularise the fit. It must be below 1. To add k such
            samples to N rows, pass k / (N + k).
        l2: The strength of an L2 penalty, which adds l2/2 Σ_{i<j} Wᵢⱼ² to the mean loss of
            pseudolikelihood or maximum likelihood.
        l1: The strength of an L1 penalty, which adds l1 Σ_{i<j} |Wᵢⱼ| to the mean loss of
            pseudolikelihood or of the kinetic likelihood. Pass "ebic" to select the edges by the
            extended Bayesian information criterion (EBIC) along a path of L1 penalties, and then
            fit those edges without the penalty. "ebic" cannot run under `jit`, `vmap` or `grad`.
        weights: How many times each row counts, of shape `(rows,)`. The weights w need not be whole
            numbers. If their sum is below the effective number of rows, (Σw)² / Σw², they are
            scaled up to sum to that number. The weights of an alignment are never scaled, and are
            its `sequence_weights` by default.
        mask: Symmetric booleans of shape `(n, n)`, which are true where a coupling is allowed. The
            mask of a kinetic fit need not be symmetric.
        tol: The size of the gradient at which an iterative method stops. The default depends on the
            dtype. For "monte-carlo" and "k-pairwise" it is the allowed error of the moments, in
            standard errors of the data, and the default is 1.
        ordinal: Whether the values are ratings on an ordered scale. The model then has `Discrete`
            units and one signed coupling per pair of columns, and the methods are "auto",
            "independent" and "pseudolikelihood".
        gamma: For "elasso", the parameter γ of the EBIC. Larger values select fewer edges. The
            default is 0.25.
        rule: For "elasso", how the regressions of two columns are combined. With "and" (the
            default) an edge is kept if both regressions select it, and with "or" if either does.
        refit: Whether to refit the edges that `l1` or "elasso" selects, without the L1 penalty. The
            refit is by maximum likelihood, or for ratings by pseudolikelihood. It cannot
            run under `jit`, `vmap` or `grad`.
        trials: For a kinetic fit, the label of each row's trial. Two consecutive rows count as a
            transition only if their labels are equal. Alternatively, `data` can be a list of
            trials, or an array with the trials on its first axis.
        block_length: The number of consecutive rows that are kept together when autocorrelated rows
            are cross-validated or resampled. By default it is estimated from the autocorrelation of
            the rows. Pass 1 to treat the rows as independent.

    Returns:
        A `Fit`, which holds the model, the method and regularisation that were used, and any
            warnings.

    Raises:
        ValueError: If the data is singular for the method, for example because a column is
            constant. Under `jit`, `vmap` or `grad` the model is NaN instead, and `converged` is
            false.

    Examples:
        Two spins that agree in 80% of the rows have the coupling artanh(0.6).

        >>> data = np.repeat([[1, 1], [0, 0], [1, 0], [0, 1]], [40, 40, 10, 10], axis=0)
        >>> fit = pf.fit(data, "exact")
        >>> print(f"{fit.model.couplings[0, 1]:.2f}", fit.converged)
        0.69 True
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
        raise ValueError(
            f"Pass either {option('categorical', True)} or {option('ordinal', True)}, not both."
        )
    categorical = categorical or (isinstance(data, CategoricalTable) and not ordinal)
    kind = kind_for(categorical, ordinal, method)
    if trials is not None and kind is not KINETIC:
        raise ValueError(
            f"{option('trials')} applies only to a kinetic fit of rows in time order. "
            f"Use {option('method', 'kinetic')}, or leave out {option('trials')}."
        )
    check_method(kind, method, given)
    check_refit(refit, kind, method, l1)
    if isinstance(data, jax.core.Tracer) and explicit_mesh(data):
        again: Any = functools.partial(fit, categorical=categorical, ordinal=ordinal, refit=refit)
        given |= {"block_length": block_length, "trials": trials}
        return on_any_mesh(lambda data, weights: again(data, method, weights=weights, **given))(
            data, weights
        )
    if isinstance(data, Alignment):
        # Check the size first, because the time to weight the sequences is quadratic in the rows.
        largest = "pseudolikelihood" if method == "auto" else method
        shape = len(data.names), len(data.coding[0])
        check_size(kind, largest, shape, float_dtype(weights))
    if kind is KINETIC:
        inputs = as_transitions(data, weights, trials=trials)
    else:
        inputs = as_inputs(data, weights, categorical=categorical, ordinal=ordinal)
    if method == "elasso" and inputs.table is not None and inputs.table.n_missing:
        note = complete_rows_only(inputs.table)
        warn(
            f"{note} To use all the rows, pass {option('method', 'pseudolikelihood')} with "
            f"{option('l1', 'ebic')}."
        )
        inputs = inputs._replace(notes=(*inputs.notes, note))
    # Only model selection depends on the autocorrelation of the rows.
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
    """Add the warnings about the data, and the statistics needed to check the samples later."""
    kind, warnings = kind_of(inputs.data), [as_warning(choice.warning)] if choice.warning else []
    if is_sharded(inputs.rows.cells) and not choice.is_checked:
        # The checks would gather the sharded weights on the host, so they are left to `assess`.
        return found
    if inputs.measured is None:
        # A full estimate of the autocorrelation could take as long as the fit itself.
        inputs = inputs.with_memory(None, roughly=True)
    # An alignment always has too few rows and unseen pairs of letters, so it is not warned about.
    if not inputs.is_alignment:
        # Degenerate data would give an unregularised likelihood large couplings. So if they are
        # all small, the search for degeneracies can be skipped.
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
    """Raise an error if `refit` is requested for a fit that selects no edges."""
    if refit and kind is CATEGORICAL:
        raise ValueError(
            f"{option('refit')} applies only to a sparse network, and a categorical fit does not "
            f"select edges. Leave out {option('refit')}."
        )
    if refit and l1 is None and method != "elasso":
        raise ValueError(
            f"{option('refit')} applies only to a sparse network. To select its edges, set "
            f"{option('l1')} or use {option('method', 'elasso')}."
        )


def _finished(inputs: Inputs, choice: Choice) -> Choice:
    """Run the chosen method if it has not run yet, and check the outcome."""
    method, options, valid = choice.method, choice.options, inputs.valid
    if options.traced and method_for(inputs.data, method).penalties:
        penalties = options.pseudocount + options.l2 + (0 if options.l1 is None else options.l1)
        valid = valid & ((penalties > 0) | kind_of(inputs.data).has_maximum(inputs, options))
    model, estimate = choice.outcome or run(method, inputs.data, options, valid)
    if is_concrete(estimate):
        _check_outcome(inputs, method, options, estimate)
    return choice._replace(outcome=(model, estimate))


def _check_outcome(inputs: Inputs, method: str, options: FitOptions, estimate: Estimate) -> None:
    """Raise an error if concrete data was singular, and warn if the fit is unreliable."""
    kind, singular = kind_of(inputs.data), np.isnan(estimate.residual)
    # A likelihood that has no maximum flattens out, so the optimiser wrongly reports success.
    if _is_unbounded(inputs, method, options) and _is_large(kind, estimate.couplings):
        found = kind.degeneracies(inputs, np.asarray(options.mask))
        singular |= len(found.duplicates) > 0 or found.few_rows
        if len(found.unseen) and not singular:
            pairs = listed_pairs(inputs.names, found.unseen, 3)
            warn(
                f"Two values {kind.never_together} in the columns {pairs}. The best coupling for "
                "such a pair is infinite, so its fitted size depends only on the tolerance. "
                f"Regularise the fit with {option('pseudocount')} or {option('l2')}."
            )
    if singular:
        has_auto = not (inputs.is_alignment and in_command())  # `plefka contacts` has no "auto".
        alternative = f" Alternatively, use {kind.auto_option}." if has_auto else ""
        raise ValueError(
            f"The fit by {method_title(method)} failed because the data is singular: "
            f"{kind.why_singular(inputs)}{alternative}"
        )
    if kind.is_directed and np.asarray(estimate.rootless):
        warn(no_root(kind, method, estimate.rootless))
    estimate.warn_unless_converged(method_title(method))
