"""`plefka sample`: draw samples from a saved model."""

import gzip
import sys
import warnings
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

from .._data.alignment import ALPHABETS
from .._fit.result import Fit
from .._kinetic.simulate import simulate
from .._sample.sample import sample
from .._support.checks import check_temperature
from ..io._export import as_csv, encoding_for, is_directed
from ..io._files import write_atomically
from ..io._store import read_saved
from .console import AsJson, Seed, check_outputs, say, to_json

_BURN_IN = 1000  # the initial steps of a kinetic model that are discarded
_FASTA = (".fa", ".fasta", ".fas", ".faa", ".fna", ".afa")


def command(
    model: Annotated[
        Path,
        typer.Argument(help="A model saved by plefka fit --out or by plefka contacts --model."),
    ],
    samples: Annotated[
        int,
        typer.Option(
            "--samples",
            "-n",
            min=1,
            metavar="N",
            help="Draw this many samples. For a kinetic model they are consecutive time steps.",
        ),
    ] = 1000,
    temperature: Annotated[
        float,
        typer.Option(
            help="Sample at this temperature. A temperature of 1 gives the model as it was fitted."
        ),
    ] = 1.0,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Write the samples to this CSV file instead of printing them. For a model of an "
            "alignment, a name that ends in .fa or .fasta gives a FASTA file."
        ),
    ] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Draw samples from a saved model, and print them as CSV or write them to a file.

    Binary variables are written as -1 and 1, and categories as their labels.
    """
    check_outputs(model, out)
    machine, fit, *_ = read_saved(model)
    kinetic = is_directed(machine)
    names = fit.names if fit else [str(i + 1) for i in range(machine.fields.shape[-kinetic])]
    as_fasta = out is not None and out.name.lower().removesuffix(".gz").endswith(_FASTA)
    if as_fasta and not _is_of_alignment(fit):
        raise ValueError(
            f"{model} was not fitted to an alignment, so its samples cannot be written to {out} "
            "as sequences. Give --out a .csv file, or save a model with plefka contacts --model."
        )
    for warning in fit.warnings if fit else ():
        say(f"Warning: {warning}")
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always", UserWarning)
        key = jax.random.key(seed)
        if kinetic:
            check_temperature(temperature)
            burn_in = _BURN_IN if machine.fields.ndim == 1 else 0
            chain = jax.tree.map(lambda x: x / temperature, machine)
            drawn = simulate(chain, key, burn_in + samples)[burn_in:]
        else:
            drawn = sample(machine, key, samples, temperature=temperature)
    if drawn.ndim > 2:
        raise ValueError(
            f"The units of {model} are vectors, so its samples cannot be written as a table. Draw "
            "them in Python, with plefka.sample."
        )
    cells = np.asarray(drawn)
    rows = (cells.astype(int) if np.all(cells % 1 == 0) else cells).tolist()
    table, words = [names, *rows], [*names]
    if fit and machine.fields.ndim > 1 and not kinetic:
        table[1:] = ([labels[k] for labels, k in zip(fit.coding, row, strict=True)] for row in rows)
        words += [label for labels in fit.coding for label in labels]
    if out is not None and as_fasta:
        text = "".join(f">sample_{k}\n{''.join(row)}\n" for k, row in enumerate(table[1:], 1))
        zipped = out.suffix.lower() == ".gz"
        write_atomically(out, gzip.compress(text.encode(), mtime=0) if zipped else text.encode())
    elif out is not None:
        write_atomically(out, as_csv(table).encode(encoding_for(words)))
    for caught in raised:
        say(f"Warning: {caught.message}")
    if as_json:
        print(to_json({"names": names, "coding": fit.coding if fit else None, "samples": rows}))
    elif out is None:
        sys.stdout.write(as_csv(table).replace("\r\n", "\n"))


def _is_of_alignment(fit: Fit | None) -> bool:
    return fit is not None and any(set(fit.coding) == {tuple(x)} for x in ALPHABETS.values())
