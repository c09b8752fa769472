"""`plefka fit`: define and check the options, read the table, and choose the kind of run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import io
from .._fit.kinds.binary import BINARY
from .._fit.methods.table import METHODS
from . import fit_groups, fit_rbm, fit_run
from .console import ENCODING_HELP, AsJson, Seed, check_outputs, say
from .fit_run import Request
from .fit_weights import weights_of
from .picture import check_picture


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def command(
    file: Annotated[
        Path,
        typer.Argument(
            help="The table to fit, with a row for each sample and a column for each variable. It "
            "can be a text, xlsx, NumPy, MATLAB, SPSS, Stata, R or Parquet file."
        ),
    ],
    method: Annotated[
        str,
        _option(
            "Fit",
            "Fit by this method. The default, auto, chooses one by its score on held-out rows. "
            f"For binary data the methods are {', '.join(METHODS[BINARY])}. Here nmf is naive "
            "mean field, and exact and monte-carlo are maximum likelihood. --categorical, "
            "--ordinal and --kinetic have fewer methods.",
        ),
    ] = "auto",
    categorical: Annotated[
        bool,
        _option(
            "Fit",
            "Treat the values of each column as unordered categories, and fit a Potts model.",
            "--categorical",
        ),
    ] = False,
    pseudocount: Annotated[
        float | None,
        _option(
            "Fit",
            "Regularise the fit by mixing this fraction of uniformly random rows into the data. "
            "It must be below 1.",
        ),
    ] = None,
    l2: Annotated[
        float | None,
        _option(
            "Fit",
            "Apply an L2 penalty of this strength to the couplings, in a fit by pseudolikelihood "
            "or maximum likelihood.",
        ),
    ] = None,
    l1: Annotated[
        str | None,
        _option(
            "Fit",
            "Apply an L1 (lasso) penalty of this strength to the couplings, which makes the "
            "network sparse. With --l1 ebic, the extended BIC selects the edges.",
        ),
    ] = None,
    hidden: Annotated[
        str | None,
        _option(
            "Hidden units",
            "Train a restricted Boltzmann machine with this many hidden units, such as 32, or a "
            "deep one with several layers, such as 64,16. --method is then one of "
            f"{', '.join(fit_rbm.ESTIMATORS)}, and tap by default.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        _option(
            "Hidden units",
            "Train for this many passes over the data. By default the training takes 10,000 steps.",
            min=1,
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        _option(
            "Hidden units", "Use this many rows in each training step. The default is 32.", min=1
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        _option(
            "Hidden units",
            "Start the Adam optimiser at this learning rate, which then falls linearly to zero. "
            "The default depends on the size of the model.",
        ),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        _option(
            "Hidden units",
            "Save the state of the training to this file as it runs. If the file exists, resume "
            "from it.",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        _option(
            "Input",
            "Use only these columns. Give their names, such as a,b,c, or their positions counted "
            "from 1, such as 1,3-7.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        _option("Input", "Leave out these columns, given by name or position as for --columns."),
    ] = None,
    transpose: Annotated[
        bool,
        _option(
            "Input",
            "Read a table that has a row for each variable and a column for each sample.",
            "--transpose",
        ),
    ] = False,
    variable: Annotated[
        str | None, _option("Input", "Read this variable or sheet, if the file holds several.")
    ] = None,
    threshold: Annotated[
        float | None,
        _option(
            "Input",
            "Make the data binary: values above this threshold become +1, and the others -1.",
        ),
    ] = None,
    bin_width: Annotated[
        float | None,
        _option(
            "Input",
            "Read the file as spike times, and divide time into bins of this width, in the unit "
            "of the times. A neuron is +1 in each bin in which it fires.",
        ),
    ] = None,
    missing: Annotated[
        list[str] | None,
        _option(
            "Input",
            "Treat this value, such as -99, as a missing value. The option can be repeated.",
        ),
    ] = None,
    header: Annotated[
        bool | None,
        _option(
            "Input",
            "Say whether the first row holds the names of the columns. By default this is "
            "detected.",
        ),
    ] = None,
    encoding: Annotated[str | None, _option("Input", ENCODING_HELP)] = None,
    out: Annotated[
        Path | None,
        _option(
            "Output",
            "Save the fitted model to this file, which plefka sample and plefka infer can read.",
        ),
    ] = None,
    edges: Annotated[
        Path | None,
        _option("Output", "Write the couplings to this CSV file, with a row for each edge."),
    ] = None,
    plot: Annotated[
        Path | None,
        _option(
            "Output", "Draw the network and the checks of the fit in this .pdf, .png or .svg file."
        ),
    ] = None,
    resamples: Annotated[
        int | None,
        _option(
            "Output",
            "Estimate 95% intervals for the couplings and fields from this many bootstrap "
            "resamples.",
            "--bootstrap",
            min=2,
        ),
    ] = None,
    check: Annotated[
        bool,
        _option(
            "Output",
            "Score the fit on held-out rows. This is the default, and --no-check skips it to save "
            "time.",
        ),
    ] = True,
    seed: Seed = 0,
    as_json: AsJson = False,
    ordinal: Annotated[
        bool,
        _option(
            "Fit",
            "Treat the values as ordered ratings, and fit one signed coupling for each pair of "
            "columns.",
            "--ordinal",
        ),
    ] = False,
    gamma: Annotated[
        float | None,
        _option(
            "Fit",
            "Set the parameter γ of the extended BIC, for --method elasso. A larger value selects "
            "fewer edges. The default is 0.25.",
        ),
    ] = None,
    rule: Annotated[
        str | None,
        _option(
            "Fit",
            "Choose which edges --method elasso keeps. With 'and', the default, the regressions "
            "of both nodes must select the edge. With 'or', one is enough.",
        ),
    ] = None,
    refit: Annotated[
        bool,
        _option(
            "Fit",
            "After --l1 or --method elasso has selected the edges, fit them again without the L1 "
            "penalty.",
            "--refit",
        ),
    ] = False,
    matrix: Annotated[
        Path | None,
        _option("Output", "Write the couplings to this CSV file as an adjacency matrix."),
    ] = None,
    coding: Annotated[
        str,
        _option(
            "Output",
            "Choose the coding of the variables for --matrix: spin (±1), which is the default, or "
            "binary (0/1), whose couplings are four times as large.",
        ),
    ] = "spin",
    decimal: Annotated[
        str | None,
        _option(
            "Input",
            "Take this character, '.' or ',', as the decimal mark. It is needed only if a number "
            "such as 1,310 is ambiguous.",
        ),
    ] = None,
    positive: Annotated[
        list[str] | None,
        _option(
            "Input",
            "Code this label as +1 in every column that contains it. The option can be repeated.",
        ),
    ] = None,
    times: Annotated[
        list[str] | None,
        _option(
            "Input",
            "With --bin-width, read the spike times from this column, or from several columns "
            "that each hold the times of one neuron.",
        ),
    ] = None,
    clusters: Annotated[
        str | None,
        _option(
            "Input",
            "With --bin-width and an array of spike times, read the neuron of each spike from "
            "this file or variable.",
        ),
    ] = None,
    kinetic: Annotated[
        bool,
        _option(
            "Fit",
            "Treat the rows as consecutive time steps, and fit a kinetic Ising model, whose "
            "couplings are directed.",
            "--kinetic",
        ),
    ] = False,
    trials: Annotated[
        str | None,
        _option(
            "Input",
            "With --kinetic, read the trial of each row from this column. No transition between "
            "two trials is fitted.",
        ),
    ] = None,
    block_length: Annotated[
        int | None,
        _option(
            "Fit",
            "Hold out and resample the rows in blocks of this many consecutive rows. By default "
            "the length is chosen from the autocorrelation of the rows.",
            min=1,
        ),
    ] = None,
    weights: Annotated[
        str | None,
        _option(
            "Input",
            "Read the weight of each row from this column. Whole numbers are taken as counts of "
            "the row, and other numbers as survey weights.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        _option(
            "Groups",
            "Split the rows into two groups by this column, fit a network to each group, and test "
            "whether the networks differ.",
        ),
    ] = None,
    permutations: Annotated[
        int | None,
        _option(
            "Groups",
            "Use this many permutations in the tests of --group. The default is 1,000.",
            min=1,
        ),
    ] = None,
    stability: Annotated[
        bool,
        _option(
            "Output",
            "Report the centrality of each node, and how stable the centralities are when rows "
            "are dropped at random.",
            "--stability",
        ),
    ] = False,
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
