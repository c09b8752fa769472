"""Scores that rank the pairs of an alignment's columns as contacts."""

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
    """A symmetric matrix in which the pairs of columns likeliest to touch score highest.

    Runs eagerly. An alignment gets mean-field DCA, in O(n³q³) time and about n²q²/2 numbers.

    Args:
        source: An alignment from `io.read_alignment`, or a finished fit of one.
        score: "frobenius", the norm of a pair's couplings between letters; or for an alignment
            "di", its direct information.
        pseudocount: The share of uniformly random sequences mixed in; 0.5 by default.
        weights: One for each sequence; by default `sequence_weights(source)`.
        apc: Whether to subtract the average product, which is what a column scores with any other.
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
    """Refuse bad settings, or a job too large for the memory, before any long step."""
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
        dtype.itemsize * numbers + 8 * rows * n + 200 * n**2,  # the last, for the ranked pairs
        f"Scoring {n:,} columns of {rows:,} sequences",
        "Cut the alignment to one domain, or to one sequence's columns with --reference.",
    )
    return tiling


def _of_fit(fit: Fit, plain: bool) -> np.ndarray:
    if fit.model.couplings.ndim != 4 or any(labels[0] != GAP for labels in fit.coding):
        raise ValueError("This is no fit of an alignment. Pass plefka.fit(alignment, method).")
    if not plain:
        raise ValueError(
            "A fit has only the score 'frobenius', and its own pseudocount and weights. Leave "
            "those options out, or pass the alignment."
        )
    return np.array(frobenius(fit.model.couplings.transpose(0, 2, 1, 3)))


def _of_alignment(
    alignment: Alignment, tiling: Tiling, score: str, pseudocount: float, weights: ArrayLike
) -> np.ndarray:
    counts, dtype = as_weights(weights, len(alignment.states))[0], float_dtype()
    whole = np.rint(counts / counts.sum() * 2.0 ** (8 * dtype.itemsize - 2)).astype(
        f"i{dtype.itemsize}"
    )
    shares, columns = whole / whole.sum(), tiling.grouped(alignment.states.T)
    seen = np.array([[np.bincount(x, shares, tiling.q) for x in group] for group in columns])
    frequencies = ((1 - pseudocount) * seen + pseudocount / tiling.q).astype(dtype)
    arrays = jax.device_put((columns, whole, frequencies, np.array(pseudocount, dtype)))
    (tiles,) = _score_tiles(tiling, score, *arrays)
    scores = tiling.assembled(np.asarray(tiles))
    if not np.isfinite(scores).all():
        raise ValueError(
            f"With a pseudocount of {pseudocount:g} the couplings are too strong to be scored. "
            "Use a larger one, or the score frobenius."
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
        blocks = jnp.pad(blocks, [(0, 0), (0, 0), (1, 0), (1, 0)])  # the gap has no couplings
        if score == "frobenius":
            return frobenius(blocks)
        itself = (i == j) & np.eye(width, dtype=bool)[..., None, None]
        first, second = jnp.broadcast_arrays(frequencies[i, :, None], frequencies[j, None])
        return direct_information(jnp.where(itself, 0, blocks), first, second)

    tiles = couplings(tiling, covariance(tiling, states, weights, frequencies, pseudocount))
    return (jax.lax.map(one, (tiles, *tiling.pairs)),)
