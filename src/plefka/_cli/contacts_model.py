"""The Potts model of `plefka contacts`, and its tables of mutations and of sequence scores."""

import warnings

import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.alignment import GAP, Alignment
from .._dca.mutations import mutation_energies
from .._fit.data.inputs import as_inputs
from .._fit.diagnostics.correlations import Correlations, compare_correlations, correlation_warnings
from .._fit.fit import fit
from .._fit.kinds.categorical import CATEGORICAL
from .._fit.methods.table import check_size
from .._fit.result import Fit, with_warnings
from .._support.checks import check_scalar

L2 = 0.01  # the default for pseudolikelihood
PSEUDOCOUNT = 0.001  # the default except for nmf; it keeps unseen letters possible
_CELLS = 2**22  # sequences are scored in batches of about this many one-hot entries


def check_settings(method: str, score: str, pseudocount: float, l2: float | None) -> None:
    """Raise an error if the method is unknown, or if an option is invalid for it."""
    if method not in ("nmf", "pseudolikelihood", "monte-carlo"):
        raise ValueError(
            f"There is no method {method!r}. Set --method to nmf, pseudolikelihood or monte-carlo."
        )
    if method == "nmf":
        if l2 is not None:
            raise ValueError(
                "--l2 does not apply to --method nmf. Add --method pseudolikelihood, or leave out "
                "--l2."
            )
        return
    if score != "frobenius":
        raise ValueError(
            f"--method {method} does not support --score {score!r}. Use --score frobenius, or "
            "--score di with --method nmf."
        )
    rule = f"above 0 and below 1, such as {PSEUDOCOUNT}"
    check_scalar(pseudocount, "--pseudocount", rule, lambda x: 0 < x < 1)
    if l2 is not None and not (method == "monte-carlo" and l2 == 0):
        check_scalar(l2, "--l2", f"finite and above 0, such as {L2}", lambda x: 0 < x < np.inf)


def check_fits_in_memory(alignment: Alignment, method: str) -> None:
    """Raise an error if the model would not fit in memory, before any slow step has run."""
    remedy = (
        "Cut the alignment to one domain, or keep only one sequence's columns with --reference."
    )
    shape = len(alignment.coding), len(alignment.coding[0])
    try:
        check_size(CATEGORICAL, method, shape, np.dtype(np.float32))
    except ValueError as error:
        raise ValueError(str(error).replace(CATEGORICAL.if_too_large, remedy)) from None


def fitted(
    alignment: Alignment,
    weights: np.ndarray,
    method: str,
    pseudocount: float,
    l2: float | None,
    key: PRNGKeyArray,
) -> Fit:
    """Fit the Potts model, and raise an error if the fit does not converge."""
    l2 = L2 if l2 is None and method == "pseudolikelihood" else l2
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* did not converge")
        found = fit(alignment, method, weights=weights, pseudocount=pseudocount, l2=l2, key=key)
    if not found.converged:
        raise ValueError(
            f"The fit did not converge (residual {float(found.residual):.2g}). Raise --l2 or "
            "--pseudocount."
        )
    return found


def with_samples(
    found: Fit, alignment: Alignment, weights: np.ndarray, key: PRNGKeyArray
) -> tuple[Fit, Correlations]:
    """Compare the model's samples with the alignment, and add any warning to the fit."""
    inputs = as_inputs(alignment, weights, found.model.fields.dtype, categorical=True)
    samples = compare_correlations(found.model, inputs, key)
    messages = [*found.warnings, *correlation_warnings(samples, found.method)]
    return with_warnings(found, messages), samples


def mutation_table(found: Fit, alignment: Alignment) -> list[tuple]:
    """Return the table of `--mutations`: a header, and a row for each letter at each position."""
    wild = _wild_type(alignment)
    changes = np.asarray(mutation_energies(found, wild)).tolist()
    labels = ["gap" if label == GAP else label for label in alignment.coding[0]]
    rows = [
        (position, labels[state], label, change)
        for position, state, row in zip(alignment.positions, wild, changes, strict=True)
        for label, change in zip(labels, row, strict=True)
    ]
    return [("position", "wild_type", "mutant", "energy_change"), *rows]


def sequence_table(
    found: Fit, alignment: Alignment, names: tuple[str, ...], states: np.ndarray
) -> list[tuple]:
    """Return the table of `--sequence-scores`: a header, and a row for each sequence."""
    states = np.vstack([_wild_type(alignment), states])
    step = max(1, _CELLS // found.model.fields.size)
    parts = [found.model.log_weight(states[k : k + step]) for k in range(0, len(states), step)]
    logs = np.concatenate(parts, dtype=float)
    rows = zip(names, logs[1:].tolist(), (logs[0] - logs[1:]).tolist(), strict=True)
    return [("name", "log_weight", "energy_change"), *rows]


def _wild_type(alignment: Alignment) -> np.ndarray:
    """Return the states of the reference sequence, or of the first sequence if there is none.

    Letters of the reference that are not in the alphabet become gaps.
    """
    if alignment.reference is None:
        return alignment.states[0]
    letters = "".join(alignment.coding[0])
    return np.array([max(letters.find(x), 0) for x in alignment.reference], np.int8)
