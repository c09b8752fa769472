"""Comparing the frequencies and connected correlations of a Potts model with its data."""

import warnings
from dataclasses import dataclass, field, fields

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._models.potts import Potts
from ..._sample.chains import sweep_seconds
from ..._sample.sample import sample
from ..._support.options import in_command, option
from ..data.inputs import Inputs
from ..data.rows import in_chunks, overlaps
from ..data.states import States
from ..methods.imputation import filled_in

OTHER_ROWS = "These rows may come from a different distribution than the training data."
_CHAINS = 64, 1024  # the smallest and the largest number of chains
_DRAWS, _SWEEPS = 20, 400  # per chain, where the sweeps include the burn-in
_SECONDS = 80  # The budget is generous, as `sweep_seconds` overestimates Potts sweeps severalfold.
_MOST_TIMES = 16  # Missing values multiply the number of draws by at most this.
_LEAST_OBSERVED = 0.05  # the floor on the fraction of the rows in which a pair is observed


@dataclass(frozen=True, eq=False)
class Correlations:
    """A comparison of samples from a Potts model with the data, as found in a `PottsReport`.

    A connected correlation is f(i, a, j, b) - f(i, a) f(j, b), where f is a frequency, i < j are
    two columns, and a and b are their states. `pearson` and `error` are corrected for the finite
    number of samples from the model, so they estimate the values that infinitely many samples would
    give. The arrays are not corrected. Two columns that are never observed in the same row are not
    compared.

    Attributes:
        pearson: The Pearson coefficient r between the connected correlations of the model and of
            the data.
        slope: The slope of the correlations of the model against those of the data. A slope below 1
            means that the correlations of the model are too weak.
        error: The root-mean-square difference between the two sets of correlations.
        noise: The value of `error` that the sampling error of the data alone would give.
        n_samples: The number of samples that were drawn from the model.
        data: The connected correlations of the data, as one vector.
        model: The connected correlations of the samples, in the same order.
        data_frequencies: The frequency of each state of each column in the data, as one vector.
        model_frequencies: The frequencies in the samples, in the same order.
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
    """Draw samples with `sample`, as a user would, and compare them with the data."""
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
    # Values that were sampled from the model agree with it, which dilutes any difference. So the
    # difference is divided by the fraction of the rows that were observed. It is still zero for a
    # correct model, even if which values are missing depends on the observed values.
    (p, filled), p_model = statistics(rows), (p_first + p_second) / 2
    p = np.clip(p_model + (p - p_model) / seen.diagonal()[:, None], 0, 1)
    data_first, data_second = (x + (filled - x) / pair_seen for x in (first, second))
    product = (data_first @ second + data_second @ first) / 2
    data_square, model_square = _square(data_first, data_second), _square(first, second)
    error_square = max((first - data_first) @ (second - data_second), 0)
    # Sum the variances of all the entries, assuming that the columns are independent.
    v, count = np.sum(p * (1 - p), axis=1), max(len(filled), 1)
    variance = np.sum(np.outer(v, v) / seen, where=is_compared)
    size = inputs.rows.counts.sum() / inputs.memory.time_of_pairs
    with np.errstate(invalid="ignore", divide="ignore"):  # Zero correlations give NaN.
        # The correlations of each pair sum to zero, so no mean needs to be subtracted.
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
    """Draw samples from an even number of chains.

    `seen` is the mean fraction of the rows in which a pair is observed. Missing values magnify the
    noise, so they need more samples.
    """
    affordable = _SECONDS / _SWEEPS / sweep_seconds(model)
    chains = 2 * int(np.clip(affordable, *_CHAINS) / 2)
    times = round(np.clip(min(1 / seen**2, affordable / chains), 1, _MOST_TIMES))
    with warnings.catch_warnings(action="ignore"):  # Stuck chains will show up as a poor match.
        return np.asarray(sample(model, key, times * _DRAWS * chains, n_chains=chains))


def _square(first: np.ndarray, second: np.ndarray) -> float:
    """Return the squared length of a vector, given two estimates with independent noise.

    The inner product of the estimates is unbiased. But if they are mostly noise it can be near zero
    by chance, which would put r near ±1. So the result is never less than three standard errors of
    the product of the noise terms.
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
    """Return the result of `figures_of` as a sentence for a report."""
    return (
        "Connected correlations of {n_samples:,} samples from the model, compared with the data: "
        "Pearson r = {pearson:.3f} (corrected for sampling noise), slope {slope:.2f}."
    ).format(**figures)


def closer_match() -> str:
    """Return the remedy for a Monte Carlo fit that does not match the moments of the data."""
    tolerance = "" if in_command() else " or a smaller tol"
    return f"For a closer match, use less regularisation{tolerance}."


def correlation_warnings(
    found: Correlations, method: str, *, is_training: bool = True
) -> list[str]:
    """Warn if the correlations of the model are far off, by more than the sampling error."""
    is_close = found.pearson >= 0.9 and abs(found.slope - 1) <= 0.2
    if is_close or not found.error > 1.5 * found.noise or method == "independent":
        return []
    if not is_training:
        remedy = OTHER_ROWS
    elif method == "monte-carlo":
        remedy = closer_match()
    else:
        remedy = f"For samples that resemble the data, use {option('method', 'monte-carlo')}."
    return [
        "Samples from the model do not match the connected correlations of the data "
        f"(Pearson r = {found.pearson:.2f}, slope {found.slope:.2f}). {remedy}"
    ]
