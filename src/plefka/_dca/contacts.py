"""Scores that rank the pairs of an alignment's columns by how likely they are to be in contact."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._data.alignment import GAP, Alignment
from .._fit.data.reweighting import sequence_weights
from .._fit.result import Fit
from .._support.arrays import float_dtype
from .._support.checks import as_weights, check_instance, check_scalar
from .._support.memory import check_memory
from .._support.options import option
from .scores import direct_information, frobenius, without_average_product
from .tiles import Tiling, couplings, covariance

SCORES = ("frobenius", "di")
PSEUDOCOUNT = 0.5


def contact_scores(
    source: Alignment | Fit,
    *,
    score: str = "frobenius",
    pseudocount: float | None = None,
    weights: ArrayLike | None = None,
    apc: bool = True,
) -> Float[np.ndarray, "n n"]:
    """Score each pair of an alignment's columns by how likely its residues are to be in contact.

    Given an alignment, this runs mean-field direct coupling analysis (DCA). For n columns of q
    states, that takes O(n³q³) time, and stores about n²q²/2 numbers. Given a fit, it scores the
    fitted couplings. It cannot be called under `jit`, `vmap` or `grad`.

    Args:
        source: An alignment from `io.read_alignment`, or the result of `fit` for an alignment.
        score: "frobenius" is the Frobenius norm of a pair's couplings between letters, in the
            zero-sum gauge and without the gap state. "di" is the pair's direct information, and
            needs an alignment.
        pseudocount: The fraction of the total weight that is given to uniformly random sequences
            when the frequencies are computed. It must be above 0 and below 1. The default is 0.5.
            It applies only to an alignment.
        weights: The weight of each sequence. The default is `sequence_weights(source)`. It applies
            only to an alignment.
        apc: Whether to apply the average product correction (APC), which subtracts from each score
            the product of the two columns' mean scores, divided by the mean of all scores.

    Returns:
        A symmetric NumPy array of shape `(n, n)` with a zero diagonal. A higher score means a more
            likely contact.

    Examples:
        >>> letters = np.random.default_rng(0).choice(list("ACGU"), (200, 6))
        >>> letters[:, 4] = letters[:, 1]  # make two columns covary
        >>> np.savetxt("family.aln", letters, fmt="%s", delimiter="")
        >>> scores = pf.contact_scores(pf.io.read_alignment("family.aln"))
        >>> print(*np.unravel_index(scores.argmax(), scores.shape))
        1 4
    """
    if isinstance(source, Fit):
        scores = _of_fit(source, score == "frobenius" and pseudocount is None and weights is None)
    else:
        pseudocount = PSEUDOCOUNT if pseudocount is None else pseudocount
        tiling = check_job(source, score, pseudocount, float_dtype())
        weights = sequence_weights(source) if weights is None else weights
        scores = _of_alignment(source, tiling, score, pseudocount, weights)
    return without_average_product(scores) if apc else scores


def check_job(alignment: Alignment, score: str, pseudocount: float, dtype: np.dtype) -> Tiling:
    """Check the settings and the memory needed before any slow step, and return the tiling."""
    check_instance(alignment, Alignment, "source", "plefka.io.read_alignment(path)")
    if score not in SCORES:
        raise ValueError(f"There is no score {score!r}. Choose {' or '.join(SCORES)}.")
    check_scalar(
        pseudocount, "pseudocount", "above 0 and below 1, such as 0.5", lambda x: 0 < x < 1
    )
    rows, n = alignment.states.shape
    tiling = Tiling(n, len(alignment.coding[0]))
    numbers = tiling.size * (1 + 10 / tiling.groups) + 3 * rows * tiling.width
    check_memory(
        dtype.itemsize * numbers + 8 * rows * n + 200 * n**2,  # 200 n² is for ranking the pairs
        f"Scoring {n:,} columns of {rows:,} sequences",
        f"Cut the alignment down to one domain, or read it with the {option('reference')} option "
        "to keep only the columns of one sequence.",
    )
    return tiling


def _of_fit(fit: Fit, plain: bool) -> np.ndarray:
    if fit.model.couplings.ndim != 4 or any(labels[0] != GAP for labels in fit.coding):
        raise ValueError(
            "This is not a fit of an alignment. Pass the result of plefka.fit(alignment, method)."
        )
    if not plain:
        raise ValueError(
            "A fit supports only the score 'frobenius', and its pseudocount and weights were set "
            "when it was fitted. Leave those arguments out, or pass the alignment instead."
        )
    return np.array(frobenius(fit.model.couplings.transpose(0, 2, 1, 3)))


def _of_alignment(
    alignment: Alignment, tiling: Tiling, score: str, pseudocount: float, weights: ArrayLike
) -> np.ndarray:
    counts, dtype = as_weights(weights, len(alignment.states))[0], float_dtype()
    whole = np.rint(counts / counts.sum() * 2.0 ** (8 * dtype.itemsize - 2)).astype(
        f"i{dtype.itemsize}"
    )
    fractions, columns = whole / whole.sum(), tiling.grouped(alignment.states.T)
    seen = np.array([[np.bincount(x, fractions, tiling.q) for x in group] for group in columns])
    frequencies = ((1 - pseudocount) * seen + pseudocount / tiling.q).astype(dtype)
    arrays = jax.device_put((columns, whole, frequencies, np.array(pseudocount, dtype)))
    (tiles,) = _score_tiles(tiling, score, *arrays)
    scores = tiling.assembled(np.asarray(tiles))
    if not np.isfinite(scores).all():
        raise ValueError(
            f"With a pseudocount of {pseudocount:g}, the couplings are too strong to be scored. "
            f"Increase {option('pseudocount')}, or use {option('score', 'frobenius')}."
        )
    return scores


@eqx.filter_jit
def _score_tiles(
    tiling: Tiling,
    score: str,
    states: Array,
    weights: Array,
    frequencies: Array,
    pseudocount: Array,
) -> tuple[Float[Array, "tiles width width"]]:
    width, q = tiling.width, tiling.q

    def one(item: tuple[Array, Array, Array]) -> Array:
        tile, i, j = item
        blocks = tile.reshape(width, q - 1, width, q - 1).transpose(0, 2, 1, 3)
        # The couplings of the gap state are zero.
        blocks = jnp.pad(blocks, [(0, 0), (0, 0), (1, 0), (1, 0)])
        if score == "frobenius":
            return frobenius(blocks)
        itself = (i == j) & np.eye(width, dtype=bool)[..., None, None]
        first, second = jnp.broadcast_arrays(frequencies[i, :, None], frequencies[j, None])
        return direct_information(jnp.where(itself, 0, blocks), first, second)

    tiles = couplings(tiling, covariance(tiling, states, weights, frequencies, pseudocount))
    return (jax.lax.map(one, (tiles, *tiling.pairs)),)
