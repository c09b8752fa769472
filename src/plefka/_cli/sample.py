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
from ..io._store import load_either
from .console import AsJson, Seed, check_outputs, to_json


def command(
    model: Annotated[Path, typer.Argument(help="A model saved by plefka fit --out.")],
    samples: Annotated[int, typer.Option("--samples", "-n", min=1, help="How many rows.")] = 1000,
    temperature: Annotated[float, typer.Option(help="1 is the model as it was fitted.")] = 1.0,
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to the screen.")] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Draw rows of ±1 from a saved model with the heat bath."""
    check_outputs(model, out)
    ising, fit = load_either(model)
    names = fit.names if fit else [str(i + 1) for i in range(ising.fields.size)]
    drawn = sample(ising, jax.random.key(seed), samples, temperature=temperature)
    rows = np.asarray(drawn).astype(np.int8).tolist()
    if out is not None:
        write_atomically(out, as_csv([names, *rows]).encode(encoding_for(names)))
    if as_json:
        print(to_json({"names": names, "coding": fit.coding if fit else None, "samples": rows}))
    elif out is None:
        sys.stdout.write(as_csv([names, *rows]).replace("\r\n", "\n"))
