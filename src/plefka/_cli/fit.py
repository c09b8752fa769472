"""plefka fit: its options, and the table."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import io
from .._fit.kinds.binary import BINARY
from .._fit.methods.table import METHODS
from . import fit_groups, fit_rbm, fit_run
from .console import AsJson, Seed, check_outputs, say
from .fit_run import Request
from .fit_weights import weights_of
from .picture import check_picture


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def command(
    file: Annotated[
        Path, typer.Argument(help="A table: text, xlsx, NumPy, MATLAB, SPSS, Stata, R or Parquet.")
    ],
    method: Annotated[
        str, _option("Fit", f"auto (the default), {', '.join(METHODS[BINARY])}.")
    ] = "auto",
    categorical: Annotated[
        bool, _option("Fit", "Keep each column's values as states: a Potts model.", "--categorical")
    ] = False,
    pseudocount: Annotated[float | None, _option("Fit", "Share of uniform rows to mix in.")] = None,
    l2: Annotated[float | None, _option("Fit", "L2 penalty on the couplings.")] = None,
    l1: Annotated[str | None, _option("Fit", "L1 penalty, or ebic to select the edges.")] = None,
    hidden: Annotated[
        str | None,
        _option("Hidden units", f"32, or layers as 64,16; by {', '.join(fit_rbm.ESTIMATORS)}."),
    ] = None,
    epochs: Annotated[int | None, _option("Hidden units", "Else 10,000 steps.", min=1)] = None,
    batch_size: Annotated[int | None, _option("Hidden units", "Rows a step; 32.", min=1)] = None,
    learning_rate: Annotated[float | None, _option("Hidden units", "Adam's, at first.")] = None,
    checkpoint: Annotated[
        Path | None, _option("Hidden units", "Save progress here, and resume from it.")
    ] = None,
    columns: Annotated[list[str] | None, _option("Input", "Keep: names, or 1,3-7.")] = None,
    exclude: Annotated[list[str] | None, _option("Input", "Columns to leave out.")] = None,
    transpose: Annotated[bool, _option("Input", "The spins are rows.", "--transpose")] = False,
    variable: Annotated[str | None, _option("Input", "The variable or sheet to read.")] = None,
    threshold: Annotated[float | None, _option("Input", "Values above it become +1.")] = None,
    bin_width: Annotated[float | None, _option("Input", "Bin rows of unit and spike time.")] = None,
    missing: Annotated[list[str] | None, _option("Input", "A value that means missing.")] = None,
    header: Annotated[bool | None, _option("Input", "Whether row 1 holds names.")] = None,
    encoding: Annotated[str | None, _option("Input", "Of a text file, such as cp1251.")] = None,
    out: Annotated[Path | None, _option("Output", "Save the model here.")] = None,
    edges: Annotated[Path | None, _option("Output", "Write the couplings as CSV.")] = None,
    plot: Annotated[Path | None, _option("Output", "All figures, as pdf, png or svg.")] = None,
    resamples: Annotated[
        int | None, _option("Output", "Resamples, for 95% intervals.", "--bootstrap", min=2)
    ] = None,
    check: Annotated[bool, _option("Output", "--no-check skips the held-out score.")] = True,
    seed: Seed = 0,
    as_json: AsJson = False,
    ordinal: Annotated[
        bool, _option("Fit", "The values are ratings: one signed coupling a pair.", "--ordinal")
    ] = False,
    gamma: Annotated[float | None, _option("Fit", "For elasso, EBIC's γ; 0.25.")] = None,
    rule: Annotated[str | None, _option("Fit", "For elasso: and (the default), or or.")] = None,
    refit: Annotated[
        bool, _option("Fit", "Fit the selected edges again, without L1.", "--refit")
    ] = False,
    matrix: Annotated[Path | None, _option("Output", "Write the adjacency matrix as CSV.")] = None,
    coding: Annotated[str, _option("Output", "Of --matrix: spin (±1), or binary (0/1).")] = "spin",
    decimal: Annotated[str | None, _option("Input", "The mark: 1.310 or 1,310.")] = None,
    positive: Annotated[list[str] | None, _option("Input", "A label to take as +1.")] = None,
    times: Annotated[list[str] | None, _option("Input", "The columns of spike times.")] = None,
    clusters: Annotated[
        str | None, _option("Input", "The file or variable with each spike's unit.")
    ] = None,
    kinetic: Annotated[
        bool, _option("Fit", "The rows are in time order: directed couplings.", "--kinetic")
    ] = False,
    trials: Annotated[str | None, _option("Input", "For --kinetic, the column of trials.")] = None,
    block_length: Annotated[
        int | None,
        _option("Fit", "Rows to hold out or resample together; else by their memory.", min=1),
    ] = None,
    weights: Annotated[
        str | None, _option("Input", "The column of each row's count or survey weight.")
    ] = None,
    group: Annotated[
        str | None, _option("Groups", "The column that tells two groups apart, to compare them.")
    ] = None,
    permutations: Annotated[int | None, _option("Groups", "For the tests; 1,000.", min=1)] = None,
    stability: Annotated[
        bool, _option("Output", "Test whether centrality survives dropping rows.", "--stability")
    ] = False,
) -> None:
    """Fit an Ising, Potts, ordinal, kinetic or layered model, and say how far to trust it."""
    models = [out, matrix]
    if group is not None:
        models = [fit_groups.numbered(path, number) for path in models for number in (1, 2)]
    for source in [file] if clusters is None else [file, Path(clusters)]:
        check_outputs(source, *models, edges, plot, checkpoint)
    check_picture(plot)
    settings = {"pseudocount": pseudocount, "l2": l2, "l1": _number_or_word(l1)}
    extras = {"gamma": gamma, "rule": rule, "ordinal": ordinal or None, "refit": refit or None}
    extras["block_length"] = block_length
    settings |= {name: value for name, value in extras.items() if value is not None}
    outputs = (out, edges, plot, resamples, check, as_json, matrix, coding, stability)
    request = Request(file, method, settings, seed, *outputs)
    layer = fit_rbm.Layer(fit_rbm.sizes_of(hidden), epochs, batch_size, learning_rate, checkpoint)
    if hidden and (categorical or ordinal):
        flag = "--ordinal" if ordinal else "--categorical"
        raise ValueError(f"--hidden is for binary data. Leave out it or {flag}.")
    if hidden and (matrix or settings.keys() & extras.keys()):
        raise ValueError("An RBM takes no --gamma, --rule, --refit, --block-length or --matrix.")
    if not hidden and any(option is not None for option in layer[1:]):
        raise ValueError(
            "--epochs, --batch-size, --learning-rate and --checkpoint are for an RBM. Add --hidden."
        )
    kinetic = kinetic or method.startswith("kinetic")
    if trials is not None and not kinetic:
        raise ValueError("--trials is for rows in time order. Add --kinetic.")
    if kinetic and hidden:
        raise ValueError("--hidden does not go with --kinetic. Leave one of them out.")
    if kinetic and not method.startswith("kinetic"):
        request = request._replace(method="kinetic" if method == "auto" else f"kinetic-{method}")
    aside = {flag: x for flag, x in (("--group", group), ("--weights", weights)) if x is not None}
    if hidden and (flags := [*aside, *["--stability"] * stability]):
        raise ValueError(f"{flags[0]} is for fits with no hidden units. Leave it out.")
    if aside and bin_width is not None:
        raise ValueError(f"{min(aside)} names a column of a table of rows, not of spike times.")
    if group is not None:
        request = fit_groups.checked_request(request, categorical or kinetic, weights is not None)
    elif permutations is not None:
        raise ValueError("--permutations is for comparing two groups. Add --group.")
    if hidden:
        fit_rbm.check_request(request, layer)
    else:
        fit_run.check_request(request, categorical)
    table = io.read_table(
        file,
        categorical=categorical or ordinal,
        columns=columns,
        exclude=exclude or (),
        transpose=transpose,
        variable=variable,
        threshold=threshold,
        bin_width=bin_width,
        missing=missing or (),
        header=header,
        encoding=encoding,
        decimal=decimal,
        positive=positive or (),
        times=times or (),
        clusters=clusters,
        trials=trials,
        aside=[*aside.values()],
    )
    say(f"Read {file} as {table.reading}")
    for note in table.notes:
        say(f"Note: {note}")
    if hidden:
        assert isinstance(table, io.Table)
        fit_rbm.run(table, request, layer)
    elif group is not None:
        fit_groups.run(table, group, request, permutations or 1000)
    else:
        fit_run.run(table, request, None if weights is None else weights_of(table, weights))


def _number_or_word(text: str | None) -> Any:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
