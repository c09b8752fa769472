"""plefka sample"""

import sys
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

from .._sample.sample import sample
from ..io._export import as_csv, encoding_for
from ..io._files import write_atomically
from ..io._store import read_saved
from .console import AsJson, Seed, check_outputs, to_json


def command(
    model: Annotated[Path, typer.Argument(help="A model saved by plefka fit --out.")],
    samples: Annotated[int, typer.Option("--samples", "-n", min=1, help="How many rows.")] = 1000,
    temperature: Annotated[float, typer.Option(help="1 is the model as it was fitted.")] = 1.0,
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to the screen.")] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Draw rows from a saved model with the heat bath: numbers, or categories' labels."""
    check_outputs(model, out)
    machine, fit, *_ = read_saved(model)
    names = fit.names if fit else [str(i + 1) for i in range(len(machine.fields))]
    drawn = sample(machine, jax.random.key(seed), samples, temperature=temperature)
    if drawn.ndim > 2:
        raise ValueError(f"{model} has vector units, which fit in no table. Use plefka.sample.")
    cells = np.asarray(drawn)
    rows = (cells.astype(int) if np.all(cells % 1 == 0) else cells).tolist()
    table, words = [names, *rows], [*names]
    if fit and machine.fields.ndim > 1:
        table[1:] = ([labels[k] for labels, k in zip(fit.coding, row, strict=True)] for row in rows)
        words += [label for labels in fit.coding for label in labels]
    if out is not None:
        write_atomically(out, as_csv(table).encode(encoding_for(words)))
    if as_json:
        print(to_json({"names": names, "coding": fit.coding if fit else None, "samples": rows}))
    elif out is None:
        sys.stdout.write(as_csv(table).replace("\r\n", "\n"))
