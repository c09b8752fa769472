"""The frequencies and connected correlations of a Potts model's samples, against its data's."""

import warnings
from dataclasses import dataclass, field, fields

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._models.potts import Potts
from ..._sample.chains import sweep_seconds
from ..._sample.sample import sample
from ..data.inputs import Inputs
from ..data.rows import in_chunks
from ..data.states import States
from ..methods.imputation import filled_in

_CHAINS = 64, 1024  # the fewest and the most
_DRAWS, _SWEEPS = 20, 400  # of each chain, with its burn-in
_SECONDS = 80  # by `sweep_seconds`, which is several times too high for a Potts model


@dataclass(frozen=True, eq=False)
class Correlations:
    """How the samples of a Potts model compare with the data.

    A connected correlation is f(i, a, j, b) - f(i, a) f(j, b), for two columns i < j and a state
    of each. The figures are corrected for the noise of the samples, and the arrays are not.

    Attributes:
        pearson: The correlation coefficient r between the model's and the data's correlations.
        slope: The slope of the model's against the data's. Below 1, the model's are too weak.
        error: The RMS difference between the two.
        noise: What the data's sampling error alone would make `error`.
        n_samples: How many samples were drawn.
        data, model: The connected correlations, each as one vector.
        data_frequencies, model_frequencies: The frequency of each column's states, as one vector.
    """

    pearson: float
    slope: float
    error: float
    noise: float
    n_samples: int
    data: np.ndarray = field(repr=False)
    model: np.ndarray = field(repr=False)
    data_frequencies: np.ndarray = field(repr=False)
    model_frequencies: np.ndarray = field(repr=False)


def compare_correlations(model: Potts, inputs: Inputs, key: PRNGKeyArray) -> Correlations:
    """Draw samples as `sample` gives them to a user, and compare them with these rows."""
    rows = filled_in(inputs.rows, model.couplings, model.fields, key)
    assert isinstance(rows, States)
    chains = 2 * int(np.clip(_SECONDS / _SWEEPS / sweep_seconds(model), *_CHAINS) / 2)
    with warnings.catch_warnings(action="ignore"):  # stuck chains show as a poor match
        drawn = np.asarray(sample(model, key, _DRAWS * chains, n_chains=chains))
    levels = np.asarray(rows.levels)
    is_pair = np.triu(np.ones(2 * levels.shape[:1], bool), 1)[:, None, :, None]
    is_pair = is_pair & levels[:, :, None, None] & levels[None, None]

    def statistics(states: States) -> tuple[np.ndarray, np.ndarray]:
        frequencies, products = _moments(states)
        return np.asarray(frequencies, float), np.asarray(products)[is_pair].astype(float)

    # Alternate rows come from different chains. So the two halves have independent noise, which
    # cancels in the mean of their product.
    weights, dtype = np.ones(len(drawn) // 2), rows.weights.dtype
    (p_first, first), (p_second, second) = (
        statistics(States(*in_chunks(drawn[k::2] + 1, weights, dtype, complete=True), rows.levels))
        for k in (0, 1)
    )
    (p, data), found = statistics(rows), (first + second) / 2
    v, count = p * (1 - p), max(len(data), 1)
    # The sum over all entries of their variances, if the columns were independent.
    variance = (v.sum() ** 2 - np.sum(v.sum(axis=1) ** 2)) / 2
    size = inputs.rows.counts.sum() / inputs.memory.time_of_pairs
    with np.errstate(invalid="ignore", divide="ignore"):  # NaN if either has no correlations
        # The correlations of each pair sum to zero, so no mean needs to be taken away.
        pearson = np.clip(data @ found / np.sqrt((data @ data) * (first @ second)), -1, 1)
        slope = data @ found / (data @ data)
    return Correlations(
        pearson=float(pearson),
        slope=float(slope),
        error=float(np.sqrt(max((first - data) @ (second - data), 0) / count)),
        noise=float(np.sqrt(variance / size / count)),
        n_samples=len(drawn),
        data=data,
        model=found,
        data_frequencies=p[levels],
        model_frequencies=((p_first + p_second) / 2)[levels],
    )


@eqx.filter_jit
def _moments(rows: States) -> tuple[Array, Array]:
    frequencies = rows.frequencies()
    return frequencies, rows.products(frequencies)


def figures_of(found: Correlations) -> dict[str, float]:
    """Return the comparison without its arrays, for a command's report."""
    return {part.name: getattr(found, part.name) for part in fields(found) if part.repr}


def in_words(figures: dict[str, float]) -> str:
    """Return those figures as a line of a report."""
    return (
        "Connected correlations of {n_samples:,} samples against the data's: r = {pearson:.3f}, "
        "slope {slope:.2f}."
    ).format(**figures)


def correlation_warnings(found: Correlations, method: str, *, is_own: bool = True) -> list[str]:
    """Warn if the correlations are off by much, and by more than the data's sampling error."""
    is_close = found.pearson >= 0.9 and abs(found.slope - 1) <= 0.2
    if is_close or not found.error > 1.5 * found.noise or method == "independent":
        return []
    if not is_own:
        remedy = "These rows may differ from those that it was fitted to."
    elif method == "monte-carlo":
        remedy = "To match them, use less regularisation, or a smaller tol."
    else:
        remedy = "For samples that are like the data, use the method monte-carlo."
    return [
        f"The model's samples miss the data's connected correlations (r = {found.pearson:.2f}, "
        f"slope {found.slope:.2f}). {remedy}"
    ]
