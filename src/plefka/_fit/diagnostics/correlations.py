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
from ..data.rows import in_chunks, overlaps
from ..data.states import States
from ..methods.imputation import filled_in

_CHAINS = 64, 1024  # the fewest and the most
_DRAWS, _SWEEPS = 20, 400  # of each chain, with its burn-in
_SECONDS = 80  # by `sweep_seconds`, which is several times too high for a Potts model
_MOST_TIMES = 16  # as many draws, where cells are missing
_LEAST_OBSERVED = 0.05  # a pair that is observed in a smaller share of the rows counts as this


@dataclass(frozen=True, eq=False)
class Correlations:
    """How the samples of a Potts model compare with the data.

    A connected correlation is f(i, a, j, b) - f(i, a) f(j, b), for two columns i < j and a state
    of each. `pearson` and `error` are corrected for the noise of the samples, so they estimate
    what infinitely many would give. The arrays are not corrected. Columns that are never observed
    in the same row are not compared.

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
    levels, seen = np.asarray(rows.levels), overlaps(inputs.rows) / inputs.rows.counts.sum()
    is_compared, seen = np.triu(seen > 0, 1), np.maximum(seen, _LEAST_OBSERVED)
    is_pair = is_compared[:, None, :, None] & levels[:, :, None, None] & levels[None, None]
    pair_seen = np.broadcast_to(seen[:, None, :, None], is_pair.shape)[is_pair]
    drawn = _samples(model, key, seen.mean())

    def statistics(states: States) -> tuple[np.ndarray, np.ndarray]:
        frequencies, products = _moments(states)
        return np.asarray(frequencies, float), np.asarray(products)[is_pair].astype(float)

    # Alternate rows come from different chains. So the two halves have independent noise, which
    # cancels in the product of a vector from one half with a vector from the other.
    weights, dtype = np.ones(len(drawn) // 2), rows.weights.dtype
    (p_first, first), (p_second, second) = (
        statistics(States(*in_chunks(drawn[k::2] + 1, weights, dtype, complete=True), rows.levels))
        for k in (0, 1)
    )
    # The cells that the model filled in agree with it. So the difference between the filled rows
    # and the model is divided by the share of the rows that were observed. It stays zero for a
    # model that is right, even if the gaps depend on the observed cells.
    (p, filled), p_model = statistics(rows), (p_first + p_second) / 2
    p = np.clip(p_model + (p - p_model) / seen.diagonal()[:, None], 0, 1)
    data_first, data_second = (x + (filled - x) / pair_seen for x in (first, second))
    product = (data_first @ second + data_second @ first) / 2
    data_square, model_square = _square(data_first, data_second), _square(first, second)
    error_square = max((first - data_first) @ (second - data_second), 0)
    # The sum over all entries of their variances, if the columns were independent.
    v, count = np.sum(p * (1 - p), axis=1), max(len(filled), 1)
    variance = np.sum(np.outer(v, v) / seen, where=is_compared)
    size = inputs.rows.counts.sum() / inputs.memory.time_of_pairs
    with np.errstate(invalid="ignore", divide="ignore"):  # NaN if either has no correlations
        # The correlations of each pair sum to zero, so no mean needs to be taken away.
        pearson = np.clip(product / np.sqrt(data_square * model_square), -1, 1)
        slope = product / data_square
    return Correlations(
        pearson=float(pearson),
        slope=float(slope),
        error=float(np.sqrt(error_square / count)),
        noise=float(np.sqrt(variance / size / count)),
        n_samples=len(drawn),
        data=(data_first + data_second) / 2,
        model=(first + second) / 2,
        data_frequencies=p[levels],
        model_frequencies=p_model[levels],
    )


def _samples(model: Potts, key: PRNGKeyArray, seen: float) -> np.ndarray:
    """Draw from an even number of chains. Missing cells magnify the noise, and so call for more."""
    affordable = _SECONDS / _SWEEPS / sweep_seconds(model)
    chains = 2 * int(np.clip(affordable, *_CHAINS) / 2)
    times = round(np.clip(min(1 / seen**2, affordable / chains), 1, _MOST_TIMES))
    with warnings.catch_warnings(action="ignore"):  # stuck chains show as a poor match
        return np.asarray(sample(model, key, times * _DRAWS * chains, n_chains=chains))


def _square(first: np.ndarray, second: np.ndarray) -> float:
    """Return the squared length of a vector, from two estimates with independent noise.

    Their product is unbiased. But if they are mostly noise it can be near zero by chance, and r
    would then be near ±1. So the result is at least three standard errors of the noises' product.
    """
    return max(first @ second, np.sqrt(0.75 * np.sum((first - second) ** 4)))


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
        "Connected correlations of {n_samples:,} samples against the data's: r = {pearson:.3f} "
        "(corrected for the samples' noise), slope {slope:.2f}."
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
