"""`plefka fit`: define and check the options, read the table, and choose the kind of run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import io
from . import fit_groups, fit_rbm, fit_run
from .console import AsJson, Seed, check_outputs, say
from .fit_help import with_help
from .fit_run import Request
from .fit_weights import weights_of
from .picture import check_picture


def command(
    file: Annotated[
        Path,
        typer.Argument(
            help="The table to fit, with a row for each sample and a column for each variable. It "
            "can be a text, xlsx, NumPy, MATLAB, SPSS, Stata, R or Parquet file."
        ),
    ],
    method: Annotated[str, with_help("method")] = "auto",
    categorical: Annotated[bool, with_help("categorical", "--categorical")] = False,
    pseudocount: Annotated[float | None, with_help("pseudocount")] = None,
    l2: Annotated[float | None, with_help("l2")] = None,
    l1: Annotated[str | None, with_help("l1")] = None,
    hidden: Annotated[str | None, with_help("hidden")] = None,
    epochs: Annotated[int | None, with_help("epochs", min=1)] = None,
    batch_size: Annotated[int | None, with_help("batch_size", min=1)] = None,
    learning_rate: Annotated[float | None, with_help("learning_rate")] = None,
    checkpoint: Annotated[Path | None, with_help("checkpoint")] = None,
    columns: Annotated[list[str] | None, with_help("columns")] = None,
    exclude: Annotated[list[str] | None, with_help("exclude")] = None,
    transpose: Annotated[bool, with_help("transpose", "--transpose")] = False,
    variable: Annotated[str | None, with_help("variable")] = None,
    threshold: Annotated[float | None, with_help("threshold")] = None,
    bin_width: Annotated[float | None, with_help("bin_width")] = None,
    missing: Annotated[list[str] | None, with_help("missing")] = None,
    header: Annotated[bool | None, with_help("header")] = None,
    encoding: Annotated[str | None, with_help("encoding")] = None,
    out: Annotated[Path | None, with_help("out")] = None,
    edges: Annotated[Path | None, with_help("edges")] = None,
    plot: Annotated[Path | None, with_help("plot")] = None,
    resamples: Annotated[int | None, with_help("resamples", "--bootstrap", min=2)] = None,
    check: Annotated[bool, with_help("check")] = True,
    seed: Seed = 0,
    as_json: AsJson = False,
    ordinal: Annotated[bool, with_help("ordinal", "--ordinal")] = False,
    gamma: Annotated[float | None, with_help("gamma")] = None,
    rule: Annotated[str | None, with_help("rule")] = None,
    refit: Annotated[bool, with_help("refit", "--refit")] = False,
    matrix: Annotated[Path | None, with_help("matrix")] = None,
    coding: Annotated[str, with_help("coding")] = "spin",
    decimal: Annotated[str | None, with_help("decimal")] = None,
    positive: Annotated[list[str] | None, with_help("positive")] = None,
    times: Annotated[list[str] | None, with_help("times")] = None,
    clusters: Annotated[str | None, with_help("clusters")] = None,
    kinetic: Annotated[bool, with_help("kinetic", "--kinetic")] = False,
    trials: Annotated[str | None, with_help("trials")] = None,
    block_length: Annotated[int | None, with_help("block_length", min=1)] = None,
    weights: Annotated[str | None, with_help("weights")] = None,
    group: Annotated[str | None, with_help("group")] = None,
    permutations: Annotated[int | None, with_help("permutations", min=1)] = None,
    stability: Annotated[bool, with_help("stability", "--stability")] = False,
) -> None:
    """Fit an Ising model or a related model to a table, and report how well it fits."""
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
        raise ValueError(f"--hidden needs binary data. Leave out either --hidden or {flag}.")
    if hidden and (matrix or settings.keys() & extras.keys()):
        raise ValueError(
            "--hidden cannot be combined with --gamma, --rule, --refit, --block-length or "
            "--matrix. Leave those options out."
        )
    if not hidden and any(option is not None for option in layer[1:]):
        raise ValueError(
            "--epochs, --batch-size, --learning-rate and --checkpoint apply only to a model with "
            "hidden units. Add --hidden, or leave them out."
        )
    kinetic = kinetic or method.startswith("kinetic")
    if trials is not None and not kinetic:
        raise ValueError("--trials applies only to rows in time order. Add --kinetic.")
    if kinetic and hidden:
        raise ValueError("--hidden cannot be combined with --kinetic. Leave one of them out.")
    if kinetic and not method.startswith("kinetic"):
        request = request._replace(method="kinetic" if method == "auto" else f"kinetic-{method}")
    aside = {flag: x for flag, x in (("--group", group), ("--weights", weights)) if x is not None}
    if hidden and (flags := [*aside, *["--stability"] * stability]):
        raise ValueError(f"{flags[0]} cannot be combined with --hidden. Leave one of them out.")
    if aside and bin_width is not None:
        raise ValueError(
            f"{min(aside)} needs a table of samples, but with --bin-width the file is read as "
            "spike times. Leave one of them out."
        )
    if group is not None:
        request = fit_groups.checked_request(request, categorical or kinetic, weights is not None)
    elif permutations is not None:
        raise ValueError("--permutations applies only to a comparison of two groups. Add --group.")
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
