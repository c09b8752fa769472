"""plefka contacts"""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from .. import io
from .._dca.contacts import PSEUDOCOUNT, check_job, contact_scores
from .._dca.scores import NEIGHBOURS, ranked_pairs
from .._fit.data.reweighting import sequence_weights
from .._fit.diagnostics.correlations import figures_of, in_words
from ..io._alignment import read_aligned_to, read_family
from ..io._export import as_csv, encoding_for
from ..io._files import naming, write_atomically
from . import contacts_model as potts
from .console import (
    AsJson,
    Encoding,
    Seed,
    check_outputs,
    is_given,
    progress,
    say,
    show_table,
    to_json,
)
from .picture import check_picture, write_picture

_TITLES = {"frobenius": "Frobenius norm", "di": "direct information"}


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


def command(
    context: typer.Context,
    file: Annotated[
        Path, typer.Argument(help="An alignment: FASTA, A2M, A3M, Stockholm or a sequence a line.")
    ],
    method: Annotated[
        str, _option("nmf (mean field), pseudolikelihood, or monte-carlo for samples.")
    ] = "nmf",
    score: Annotated[str, _option("frobenius, or di for direct information.")] = "frobenius",
    pseudocount: Annotated[
        float,
        _option(f"Share of uniform sequences to mix in; {potts.PSEUDOCOUNT} unless by nmf."),
    ] = PSEUDOCOUNT,
    l2: Annotated[
        float | None, _option(f"Penalty on couplings; {potts.L2} for pseudolikelihood, else 0.")
    ] = None,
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
    model: Annotated[Path | None, _option("Save the Potts model, for plefka sample.")] = None,
    mutations: Annotated[
        Path | None, _option("Write each mutation's effect on the reference or first sequence.")
    ] = None,
    sequence_scores: Annotated[Path | None, _option("Write each sequence's log-weight.")] = None,
    sequences: Annotated[
        Path | None, _option("For --sequence-scores: these aligned sequences, not the family's.")
    ] = None,
    as_json: AsJson = False,
    encoding: Encoding = None,
    seed: Seed = 0,
) -> None:
    """Rank the pairs of an alignment's columns as contacts, and score mutations, by DCA."""
    mean_field = method == "nmf"
    if not mean_field and not is_given(context, "pseudocount"):
        pseudocount = potts.PSEUDOCOUNT
    potts.check_settings(method, score, pseudocount, l2)
    if sequences is not None and sequence_scores is None:
        raise ValueError("The scores of --sequences need a file. Add --sequence-scores scores.csv.")
    own_file = Path(reference) if reference is not None and Path(reference).is_file() else None
    for source in filter(None, (file, own_file, sequences)):
        check_outputs(source, out, plot, model, mutations, sequence_scores)
    check_picture(plot)
    alignment, used = read_family(file, reference, alphabet, drop_duplicates, encoding)
    say(f"Read {file}: {alignment.reading}")
    names, states, notes = alignment.records, alignment.states, list(alignment.notes)
    if sequences is not None:
        names, states, more = read_aligned_to(sequences, alignment.alphabet, used, encoding)
        notes += [f"{sequences}: {note}" for note in more]
    for note in notes:
        say(f"Note: {note}")
    needs_model, found = not mean_field or any((model, mutations, sequence_scores)), None
    samples, key = None, jax.random.key(seed)
    with jax.enable_x64(False), naming(file), progress() as announce:
        if needs_model:
            potts.check_fits_in_memory(alignment, method)
        check_job(alignment, score, pseudocount, np.dtype(np.float32))
        announce("reweighting")
        weights = sequence_weights(alignment, identity=identity)
        if needs_model:
            announce("fitting")
            found = potts.fitted(alignment, weights, method, pseudocount, l2, key)
        announce("scoring")
        if found is None or mean_field:
            scores = contact_scores(
                alignment, score=score, pseudocount=pseudocount, weights=weights, apc=apc
            )
        else:
            scores = contact_scores(found, apc=apc)
        if found is not None and mutations is not None:
            write_atomically(mutations, as_csv(potts.mutation_table(found, alignment)).encode())
        if found is not None and sequence_scores is not None:
            table = potts.sequence_table(found, alignment, names, states)
            write_atomically(sequence_scores, as_csv(table).encode(encoding_for(names)))
        if found is not None and (model is not None or method == "monte-carlo"):
            announce("checking the model's samples")
            found, samples = potts.with_samples(found, alignment, weights, key)
        if found is not None and model is not None:
            io.save(model, found)
    (rows, n), effective = alignment.states.shape, float(weights.sum())
    pairs, distant = ranked_pairs(scores, np.array(alignment.positions))
    title, warnings = _TITLES[score] + (" with APC" if apc else ""), _warnings(alignment, effective)
    warnings += found.warnings if found and samples else ()
    if out is not None:
        write_atomically(out, as_csv(_table(alignment, scores, pairs)).encode())
    if plot is not None:
        from ..plot._contacts import contact_map

        axis = "column" if reference is None else "residue"
        write_picture(plot, contact_map(scores, alignment.positions, title, axis, samples))
    if as_json:
        record = {"effective_sequences": effective, "n_sequences": rows, "score": score}
        record |= {"method": method} | {
            x: getattr(alignment, x) for x in ("alphabet", "positions", "reference")
        }
        if samples:
            record["correlations"] = figures_of(samples)
        ranked = [row[:3] for row in _table(alignment, scores, pairs)[1:]]
        print(to_json(record | {"notes": notes, "warnings": warnings, "pairs": ranked}))
    else:
        print(
            f"{rows:,} {alignment.alphabet} sequences ({effective:,.1f} effective), {n:,} columns."
        )
        if samples:
            print(in_words(figures_of(samples)))
        print(f"The best pairs over {NEIGHBOURS} apart, by {title}; --out writes them all.\n")
        header, *best = _table(alignment, scores, distant[:20])
        show_table(header, [[str(i), str(j), f"{x:.4f}", *rest] for i, j, x, *rest in best])
    for warning in warnings:
        say(f"Warning: {warning}")


def _table(alignment: io.Alignment, scores: np.ndarray, pairs: np.ndarray) -> list[tuple]:
    """A header, and a row for each pair."""
    i, j = np.array(alignment.positions)[pairs.T].tolist()
    columns = {"i": i, "j": j, "score": scores[tuple(pairs.T)].tolist()}
    if alignment.reference is not None:
        first, second = np.array(list(alignment.reference))[pairs.T].tolist()
        columns |= {"residue_i": first, "residue_j": second}
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def _warnings(alignment: io.Alignment, effective: float) -> list[str]:
    warnings, n = [], len(alignment.positions)
    if effective < n:
        warnings.append(
            f"Too few sequences: {effective:,.1f} effective for {n:,} columns, where one for each "
            "column is a low bar. Expect many false contacts, or search for more of the family."
        )
    if gapped := np.count_nonzero((alignment.states == 0).mean(axis=0) > 0.5):
        warnings.append(
            f"Gaps fill most of {gapped:,} of the {n:,} columns, and their runs look like "
            "contacts. --reference keeps only the columns of one sequence."
        )
    return warnings
