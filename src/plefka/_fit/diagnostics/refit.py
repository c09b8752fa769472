"""Recovering the data and settings of a finished fit, and refitting resamples in batches."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._support.arrays import cast, is_concrete
from ..._support.checks import check_instance
from ..._support.device import sized
from ..._support.memory import check_memory
from ..._support.progress import tell
from ..._support.threads import map_in_threads
from ...units._base import are_categories, are_spins
from ..data.inputs import Inputs, as_inputs, coded_like
from ..data.rows import Rows, centres_of
from ..data.transitions import Transitions
from ..data.trials import as_transitions
from ..kinds.binary import BINARY
from ..kinds.kind import Kind
from ..kinds.kinetic import KINETIC
from ..kinds.ordinal import ORDINAL
from ..methods.estimate import FitOptions
from ..methods.table import (
    METHODS,
    kind_for,
    kind_of,
    make_options,
    run,
    threads_for,
    working_bytes,
)
from ..result import Fit

# Earlier releases saved this as the reason of a fit with `refit=True`.
_OLD_REFIT = "maximum likelihood on the edges that were selected"
_BATCH_BYTES = 2e8
# The largest number of refits per batch, on a CPU and on an accelerator. A small batch stays in
# the cache of a core, waits less for its slowest member, and leaves enough batches for many cores.
_WIDEST = 20, 50


def inputs_and_options(
    fit: Fit, data: Any, weights: Any, key: Any, block_length: int | None, trials: Any = None
) -> tuple[Inputs, Rows, FitOptions]:
    """Check that `data` is the training data. Return it, with options that start from the fit."""
    kind = _check_fit(fit, "an Ising, ordinal or kinetic fit", BINARY, ORDINAL, KINETIC)
    inputs, rows = _with_rows(fit, kind, data, weights, trials)
    if not _is_the_same(inputs, fit):
        raise ValueError(
            "These are not the rows that were fitted. Pass the same data, with its columns in the "
            f"same order, and the same weights{' and trials' if kind is KINETIC else ''}."
        )
    if fit.reason.startswith(_OLD_REFIT) and fit._sparse_mask is None:
        raise ValueError(
            "This fit was saved by an earlier release, which did not record how its edges were "
            "selected. Fit the data again."
        )
    inputs = with_memory_of(fit, inputs, block_length)
    return inputs, rows, options_of(fit, inputs, key).starting_from(fit.model)


def in_default_precision(fit: Fit) -> Fit:
    """Round a float64 fit to float32 if 64-bit mode is off, and reset its tolerance."""
    if fit._tol.dtype == jax.dtypes.canonicalize_dtype(fit._tol.dtype):
        return fit
    rounded = jax.tree.map(lambda x: jax.device_put(np.asarray(x)), fit)
    return dataclasses.replace(rounded, _tol=None)  # type: ignore[arg-type]


def with_memory_of(fit: Fit, inputs: Inputs, block_length: int | None) -> Inputs:
    """Measure the autocorrelation of the training data, by default at the fit's block length."""
    if block_length is None and fit.block_length is not None:
        block_length = int(fit.block_length)
    return inputs.with_memory(block_length)


def any_rows(fit: Fit, data: Any, weights: Any, trials: Any) -> tuple[Inputs, Rows, bool]:
    """Return rows or transitions in the coding of the fit, and whether they are training data."""
    kind = _check_fit(fit, "an Ising, Potts or kinetic fit", BINARY, KINETIC)
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        inputs, rows = _with_rows(fit, kind, data, weights, trials)
        if _is_the_same(inputs, fit):
            return inputs, rows, True

    def coded(rows: Any) -> Any:
        return coded_like(rows, fit.names, fit.coding, trusted=fit._signature is not None)

    inputs, rows = _with_rows(fit, kind, data, weights, trials, coded)
    if len(inputs.names) != len(fit.names):
        raise ValueError(
            f"The data has {len(inputs.names)} columns, but the fit has {len(fit.names)}. Pass the "
            "same columns as were fitted."
        )
    return inputs, rows, _is_the_same(inputs, fit)


def _check_fit(fit: Fit, wanted: str, *kinds: Kind) -> Kind:
    """Return the kind of data that was fitted. Raise an error unless it is one of `kinds`."""
    check_instance(fit, Fit, "fit", "plefka.fit(data)")
    kind: Kind | None = KINETIC if fit.method in METHODS[KINETIC] else None
    if fit.method in METHODS[BINARY]:  # A model with hidden units has none of these methods.
        units = fit.model.units
        kind = kind_for(are_categories(units), not (are_categories(units) or are_spins(units)))
    if kind is None or kind not in kinds:
        raise ValueError(
            f"This function takes {wanted}, but the model of this fit has the type "
            f"{type(fit.model).__name__}. To see how much the model varies, fit other rows or "
            "weights. For held-out scores, fit with method='auto' and read fit.reason."
        )
    return kind


def _with_rows(
    fit: Fit, kind: Kind, data: Any, weights: Any, trials: Any, coded: Callable = lambda rows: rows
) -> tuple[Inputs, Rows]:
    dtype = fit.model.fields.dtype
    if kind is KINETIC:
        inputs = as_transitions(data, weights, dtype, trials=trials, coded=coded)
    elif trials is not None:
        raise ValueError("trials applies only to a kinetic fit. Leave it out.")
    else:
        inputs = as_inputs(coded(data), weights, dtype, ordinal=kind is ORDINAL)
    if not isinstance(inputs.data, Rows) or not is_concrete((fit, inputs.data)):
        raise ValueError(
            "This function needs the rows of data, not Moments, and cannot be traced. Pass the "
            "rows, and call it outside jit, vmap and grad."
        )
    if trials is None and fit._trial_ends is not None and not _is_the_same(inputs, fit):
        lengths = np.diff(fit._trial_ends, prepend=0)
        if lengths.sum() == len(inputs.weights) + 1:
            # These may be the training rows without their trial labels, so try the stored trials.
            labels = np.repeat(np.arange(len(lengths)), lengths)
            in_trials = as_transitions(data, weights, dtype, trials=labels, coded=coded)
            inputs = in_trials if _is_the_same(in_trials, fit) else inputs
    return inputs, inputs.rows


def options_of(fit: Fit, inputs: Inputs, key: Any) -> FitOptions:
    """Return the options that the fit was made with, but without a warm start."""
    settings = {"key": key, "l2": fit.l2, "l1": fit.l1}
    all_settings = settings | {"pseudocount": fit.pseudocount, "mask": fit._mask, "tol": fit._tol}
    if fit._sparse_mask is None:
        return make_options(inputs, fit.method, **all_settings)._replace(selection=fit._selection)
    # Each refit must select the edges again, or the intervals would understate their uncertainty.
    lasso = "kinetic-likelihood" if kind_of(inputs.data) is KINETIC else "pseudolikelihood"
    name = lasso if fit._selection is None else "elasso"
    sparse = make_options(inputs, name, mask=fit._sparse_mask, **settings)
    options = make_options(inputs, fit.method, **all_settings | {"l1": None})
    return options._replace(selector=(name, sparse._replace(selection=fit._selection)))


def _is_the_same(inputs: Inputs, fit: Fit) -> bool:
    if len(inputs.names) != len(fit.names):
        return False
    if fit._signature is None:  # The fit was made from Moments, or under a trace.
        if fit._centres is None:  # For an older file, only the number of transitions can be used.
            is_kinetic = isinstance(inputs.data, Transitions)
            return not is_kinetic or np.allclose(*np.array([inputs.n_samples, fit.n_samples]))
        means, known = np.asarray(centres_of(inputs.rows)), np.asarray(fit._centres)
        return np.allclose(np.where(np.abs(means) < 1, means, known), known, rtol=0, atol=1e-4)
    ours, theirs = (
        np.append(np.asarray(means), np.log(np.asarray(count)))
        for means, count in ((inputs.signature, inputs.n_samples), (fit._signature, fit.n_samples))
    )
    if fit._spread is not None and (spread := inputs.spread) is not None:
        ours, theirs = np.append(ours, spread), np.append(theirs, fit._spread)
    return np.allclose(
        ours, theirs, rtol=1e-6, atol=1e-5
    )  # Large ratings need a relative tolerance.


def with_one_imaginary_row(options: FitOptions, size: float) -> FitOptions:
    """Raise the pseudocount to at least one row, so that a constant column gives a finite fit."""
    pseudocount = max(float(options.pseudocount), 1 / (size + 1))
    return options._replace(pseudocount=cast(pseudocount, options.pseudocount.dtype))


def refits(
    method: str, rows: Rows, options: FitOptions, weights: Callable[[int], np.ndarray], count: int
) -> tuple[np.ndarray, ...]:
    """Fit `count` reweightings of the rows, and return their couplings, fields and convergence.

    The calling thread calls `weights(k)` for k = 0, 1, ... in order, so it may draw random numbers.
    """
    n, dtype = rows.shape[0], rows.weights.dtype
    job = f"Storing {count:,} refits of {n:,} columns"
    check_memory(
        3 * count * n**2 * dtype.itemsize, job, "Use fewer resamples, subsets or permutations."
    )
    names = [method] if options.selector is None else [method, options.selector[0]]
    shared, each = np.sum([working_bytes(name, rows) for name in names], axis=0)
    n_batches = -(-count // int(np.clip(_BATCH_BYTES // each, 1, sized(*_WIDEST))))
    batch = -(-count // n_batches)

    def batches() -> Iterator[tuple[np.ndarray, PRNGKeyArray]]:
        for number, keys in enumerate(jax.random.split(options.key, (n_batches, batch))):
            drawn = [weights(k) for k in range(number * batch, min((number + 1) * batch, count))]
            yield np.array(drawn + drawn[-1:] * (batch - len(drawn)), dtype), keys

    def fit_batch(drawn: tuple[np.ndarray, PRNGKeyArray]) -> tuple:
        return _refit(method, rows, options, *drawn)

    threads, parts = threads_for(rows, shared + batch * each), []
    tell(f"0 of {count:,} refits done")
    for part in map_in_threads(fit_batch, batches(), threads=threads):
        parts.append(part)
        tell(f"{min(len(parts) * batch, count):,} of {count:,} refits done")
    return tuple(np.concatenate(x)[:count] for x in zip(*parts, strict=True))


@eqx.filter_jit
def _refit(method: str, rows: Rows, options: FitOptions, weights: Any, keys: PRNGKeyArray) -> tuple:
    def one(weights: Array, key: PRNGKeyArray) -> tuple:
        return run(method, rows.reweighted(weights), options._replace(key=key))[1][:3]

    return jax.vmap(one)(weights, keys)
