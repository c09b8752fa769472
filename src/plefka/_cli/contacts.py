"""plefka contacts"""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from .. import io
from .._dca.contacts import PSEUDOCOUNT, check_job, contact_scores
from .._dca.scores import NEIGHBOURS, ranked_pairs
from .._fit.reweighting import sequence_weights
from ..io._export import as_csv
from ..io._files import naming, write_atomically
from .console import AsJson, check_outputs, progress, say, show_table, to_json
from .picture import check_picture, write_picture

_TITLES = {"frobenius": "Frobenius norm", "di": "direct information"}


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


def command(
    file: Annotated[
        Path, typer.Argument(help="An alignment: FASTA, A2M, A3M or Stockholm, gzipped or not.")
    ],
    score: Annotated[str, _option("frobenius, or di for direct information.")] = "frobenius",
    pseudocount: Annotated[float, _option("Share of uniform sequences to mix in.")] = PSEUDOCOUNT,
    identity: Annotated[float, _option("Sequences this alike share one weight.")] = 0.8,
    apc: Annotated[bool, _option("Subtract the average product.")] = True,
    drop_duplicates: Annotated[
        bool, _option("Keep one copy of each sequence.", "--drop-duplicates")
    ] = False,
    reference: Annotated[
        str | None, _option("Number residues by this record, or this FASTA file.")
    ] = None,
    alphabet: Annotated[str | None, _option("protein or rna; detected by default.")] = None,
    out: Annotated[Path | None, _option("Write the ranked pairs as CSV.")] = None,
    plot: Annotated[Path | None, _option("Draw the contact map: png, pdf or svg.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the pairs of an alignment's columns as contacts, by mean-field DCA."""
    check_outputs(file, out, plot)
    if reference is not None and Path(reference).is_file():
        check_outputs(Path(reference), out, plot)
    check_picture(plot)
    alignment = io.read_alignment(
        file, reference=reference, alphabet=alphabet, drop_duplicates=drop_duplicates
    )
    for note in alignment.notes:
        say(f"Note: {note}")
    with jax.enable_x64(False), naming(file), progress() as announce:
        check_job(alignment, score, pseudocount, np.dtype(np.float32))
        announce("reweighting")
        weights = sequence_weights(alignment, identity=identity)
        announce("scoring")
        scores = contact_scores(
            alignment, score=score, pseudocount=pseudocount, weights=weights, apc=apc
        )
    (rows, n), effective = alignment.states.shape, float(weights.sum())
    pairs, distant = ranked_pairs(scores, np.array(alignment.positions))
    title, cautions = _TITLES[score] + (" with APC" if apc else ""), _cautions(alignment, effective)
    if out is not None:
        write_atomically(out, as_csv(_table(alignment, scores, pairs)).encode())
    if plot is not None:
        from ..plot._contacts import contact_map

        axis = "column" if reference is None else "residue"
        write_picture(plot, contact_map(scores, alignment.positions, title, axis))
    if as_json:
        record = {"effective_sequences": effective, "n_sequences": rows, "score": score}
        record |= {
            x: getattr(alignment, x) for x in ("alphabet", "positions", "reference", "notes")
        }
        ranked = [row[:3] for row in _table(alignment, scores, pairs)[1:]]
        print(to_json(record | {"warnings": cautions, "pairs": ranked}))
    else:
        print(
            f"{rows:,} {alignment.alphabet} sequences ({effective:,.1f} effective), {n:,} columns."
        )
        print(f"The best pairs over {NEIGHBOURS} apart, by {title}; --out writes them all.\n")
        header, *best = _table(alignment, scores, distant[:20])
        show_table(header, [[str(i), str(j), f"{x:.4f}", *rest] for i, j, x, *rest in best])
    for caution in cautions:
        say(f"Warning: {caution}")


def _table(alignment: io.Alignment, scores: np.ndarray, pairs: np.ndarray) -> list[tuple]:
    """A header, and a row for each pair."""
    i, j = np.array(alignment.positions)[pairs.T].tolist()
    columns = {"i": i, "j": j, "score": scores[tuple(pairs.T)].tolist()}
    if alignment.reference is not None:
        first, second = np.array(list(alignment.reference))[pairs.T].tolist()
        columns |= {"residue_i": first, "residue_j": second}
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def _cautions(alignment: io.Alignment, effective: float) -> list[str]:
    cautions, n = [], len(alignment.positions)
    if effective < n:
        cautions.append(
            f"Too few sequences: {effective:,.1f} effective for {n:,} columns, where one for each "
            "column is a low bar. Expect many false contacts, or search for more of the family."
        )
    if gapped := np.count_nonzero((alignment.states == 0).mean(axis=0) > 0.5):
        cautions.append(
            f"Gaps fill most of {gapped:,} of the {n:,} columns, and their runs look like "
            "contacts. --reference keeps only the columns of one sequence."
        )
    return cautions
