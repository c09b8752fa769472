"""`plefka contacts`: direct coupling analysis (DCA) of a sequence alignment."""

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
from .._fit.methods.titles import method_title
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


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def command(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            help="An alignment of protein or RNA sequences, in FASTA, A2M, A3M or Stockholm "
            "format, or with one sequence per line."
        ),
    ],
    method: Annotated[
        str,
        _option(
            "Fit and scores",
            "Fit the couplings by this method: nmf (naive mean field), pseudolikelihood (plmDCA) "
            "or monte-carlo (bmDCA). Use monte-carlo if the model is to generate sequences.",
        ),
    ] = "nmf",
    score: Annotated[
        str,
        _option(
            "Fit and scores",
            "Score each pair by this measure: frobenius (the norm of its couplings) or di (direct "
            "information, which needs --method nmf).",
        ),
    ] = "frobenius",
    pseudocount: Annotated[
        float,
        _option(
            "Fit and scores",
            "Regularise the fit by mixing this fraction of uniformly random sequences into the "
            f"data. The default is {PSEUDOCOUNT} for nmf and {potts.PSEUDOCOUNT} for the other "
            "methods.",
            show_default=False,
        ),
    ] = PSEUDOCOUNT,
    l2: Annotated[
        float | None,
        _option(
            "Fit and scores",
            f"Apply an L2 penalty of this strength to the couplings. The default is {potts.L2} "
            "for pseudolikelihood and 0 for monte-carlo. It does not apply to nmf.",
        ),
    ] = None,
    identity: Annotated[
        float,
        _option(
            "Fit and scores",
            "Weight each sequence by one over the number of sequences that match it in at least "
            "this fraction of the columns.",
        ),
    ] = 0.8,
    apc: Annotated[
        bool, _option("Fit and scores", "Apply the average product correction (APC) to the scores.")
    ] = True,
    drop_duplicates: Annotated[
        bool,
        _option("Input", "Keep only the first copy of identical sequences.", "--drop-duplicates"),
    ] = False,
    reference: Annotated[
        str | None,
        _option(
            "Input",
            "Number the residues by this sequence, and keep only the columns in which it has a "
            "residue. Give the name of a record, or a FASTA file.",
        ),
    ] = None,
    alphabet: Annotated[
        str | None,
        _option(
            "Input",
            "Read the sequences in this alphabet: protein or rna. By default it is detected.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        _option("Output", "Write all pairs to this CSV file, with the highest score first."),
    ] = None,
    plot: Annotated[
        Path | None, _option("Output", "Draw the contact map in this .png, .pdf or .svg file.")
    ] = None,
    model: Annotated[
        Path | None,
        _option(
            "Output", "Save the fitted Potts model to this file, which plefka sample can read."
        ),
    ] = None,
    mutations: Annotated[
        Path | None,
        _option(
            "Output",
            "Write the energy change of every point mutation to this CSV file. A positive change "
            "makes the mutant less likely. The wild type is the --reference, or else the first "
            "sequence.",
        ),
    ] = None,
    sequence_scores: Annotated[
        Path | None,
        _option(
            "Output",
            "Write the log-weight (unnormalised log-probability) of each sequence to this CSV "
            "file.",
        ),
    ] = None,
    sequences: Annotated[
        Path | None,
        _option(
            "Output",
            "With --sequence-scores, score the sequences in this file instead of those in the "
            "alignment. They must be aligned to it.",
        ),
    ] = None,
    as_json: AsJson = False,
    encoding: Encoding = None,
    seed: Seed = 0,
) -> None:
    """Predict contacts and score mutations from an alignment, by direct coupling analysis."""
    mean_field = method == "nmf"
    if not mean_field and not is_given(context, "pseudocount"):
        pseudocount = potts.PSEUDOCOUNT
    potts.check_settings(method, score, pseudocount, l2)
    if sequences is not None and sequence_scores is None:
        raise ValueError(
            "--sequences needs a file to write the scores to. Add --sequence-scores scores.csv."
        )
    reference_file = (
        Path(reference) if reference is not None and Path(reference).is_file() else None
    )
    for source in filter(None, (file, reference_file, sequences)):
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
        announce("weighting the sequences by their similarity")
        weights = sequence_weights(alignment, identity=identity)
        if needs_model:
            announce("fitting the Potts model")
            found = potts.fitted(alignment, weights, method, pseudocount, l2, key)
        announce("scoring the pairs")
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
            announce("comparing the model's samples with the alignment")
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
            f"{rows:,} sequences ({effective:,.1f} effective, after down-weighting similar ones), "
            f"{n:,} columns. Method: {method_title(method)}."
        )
        if samples:
            print(in_words(figures_of(samples)))
        places = "columns, counted from 1" if reference is None else "residues of the reference"
        rest = "--out writes all pairs" if out is None else f"All pairs were written to {out}"
        print(
            f"Highest-scoring pairs with |i - j| > {NEIGHBOURS}, by {title}.\n"
            f"i and j are {places}. {rest}.\n"
        )
        header, *best = _table(alignment, scores, distant[:20])
        show_table(header, [[str(i), str(j), f"{x:.4f}", *rest] for i, j, x, *rest in best])
    for warning in warnings:
        say(f"Warning: {warning}")


def _table(alignment: io.Alignment, scores: np.ndarray, pairs: np.ndarray) -> list[tuple]:
    """Return the table of scores: a header, and then a row for each pair."""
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
            f"Too few sequences: the alignment has {effective:,.1f} effective sequences for {n:,} "
            "columns, and needs at least one per column. Expect many false contacts, unless you "
            "add more sequences of the family."
        )
    if gapped := np.count_nonzero((alignment.states == 0).mean(axis=0) > 0.5):
        warnings.append(
            f"In {gapped:,} of the {n:,} columns, most sequences have a gap. Runs of gaps can be "
            "mistaken for contacts. Use --reference to keep only the columns of one sequence."
        )
    return warnings
