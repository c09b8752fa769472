"""The text of `plefka fit --help`."""

from typing import Any

import typer

from .._fit.kinds.binary import BINARY
from .._fit.kinds.categorical import CATEGORICAL
from .._fit.kinds.kind import Kind
from .._fit.kinds.kinetic import KINETIC
from .._fit.kinds.ordinal import ORDINAL
from .._fit.methods.table import METHODS
from .console import ENCODING_HELP
from .rbm_run import ESTIMATORS


def _methods(kind: Kind) -> str:
    return ", ".join(name.removeprefix("kinetic-") for name in METHODS[kind])


# Each panel of the help holds the text for some parameters of the command.
_PANELS = {
    "Fit": {
        "method": (
            "Fit by this method. The default, auto, chooses one by its score on held-out rows. "
            f"For binary data the methods are {_methods(BINARY)}. Here nmf is naive mean field, "
            "and the -lsq methods fit naive mean field or TAP by least squares. elasso is lasso "
            "regression of each node, as in IsingFit. exact and monte-carlo are maximum "
            "likelihood, and k-pairwise also fits the distribution of the number of spins at +1. "
            f"With --categorical, the methods are {_methods(CATEGORICAL)}. With --ordinal, they "
            f"are {_methods(ORDINAL)}. With --kinetic, they are {_methods(KINETIC)}."
        ),
        "categorical": (
            "Treat the values of each column as unordered categories, and fit a Potts model."
        ),
        "pseudocount": (
            "Regularise the fit by mixing this fraction of uniformly random rows into the data. "
            "It must be below 1."
        ),
        "l2": (
            "Apply an L2 penalty of this strength to the couplings, in a fit by pseudolikelihood "
            "or maximum likelihood."
        ),
        "l1": (
            "Apply an L1 (lasso) penalty of this strength to the couplings, which makes the "
            "network sparse. With --l1 ebic, the extended BIC selects the edges."
        ),
        "ordinal": (
            "Treat the values as ordered ratings, and fit one signed coupling for each pair of "
            "columns."
        ),
        "gamma": (
            "Set the parameter γ of the extended BIC, for --method elasso. A larger value selects "
            "fewer edges. The default is 0.25."
        ),
        "rule": (
            "Choose which edges --method elasso keeps. With 'and', the default, the regressions "
            "of both nodes must select the edge. With 'or', one is enough."
        ),
        "refit": (
            "After --l1 or --method elasso has selected the edges, fit them again without the L1 "
            "penalty."
        ),
        "kinetic": (
            "Treat the rows as consecutive time steps, and fit a kinetic Ising model, whose "
            "couplings are directed. --method kinetic-NAME is short for --kinetic --method NAME."
        ),
        "block_length": (
            "Hold out and resample the rows in blocks of this many consecutive rows. By default "
            "the length is chosen from the autocorrelation of the rows."
        ),
    },
    "Hidden units": {
        "hidden": (
            "Train a restricted Boltzmann machine with this many hidden units, such as 32, or a "
            "deep one with several layers, such as 64,16. --method is then one of "
            f"{', '.join(ESTIMATORS)}. The default is tap. Here weiss is naive mean field, "
            "plefka-3 is the next order after TAP, cd is contrastive divergence, and pcd is its "
            "persistent form."
        ),
        "epochs": (
            "Train for at least this many passes over the data. The number of steps is rounded up "
            "to fill stages of equal length. By default the training takes 10,000 steps."
        ),
        "batch_size": "Use this many rows in each training step. The default is 32.",
        "learning_rate": (
            "Start the Adam optimiser at this learning rate, which then falls linearly to zero. "
            "The default depends on the size of the model."
        ),
        "checkpoint": (
            "Save the state of the training to this file as it runs. If the file exists, resume "
            "from it."
        ),
    },
    "Input": {
        "columns": (
            "Use only these columns. Give their names, such as a,b,c, or their positions counted "
            "from 1, such as 1,3-7."
        ),
        "exclude": "Leave out these columns, given by name or position as for --columns.",
        "transpose": "Read a table that has a row for each variable and a column for each sample.",
        "variable": "Read this variable or sheet, if the file holds several.",
        "threshold": (
            "Make the data binary: values above this threshold become +1, and the others -1."
        ),
        "bin_width": (
            "Read the file as spike times, and divide time into bins of this width, in the unit "
            "of the times. A neuron is +1 in each bin in which it fires."
        ),
        "missing": "Treat this value, such as -99, as a missing value. The option can be repeated.",
        "header": (
            "Say whether the first row holds the names of the columns. By default this is detected."
        ),
        "encoding": ENCODING_HELP,
        "decimal": (
            "Take this character, '.' or ',', as the decimal mark. It is needed only if a number "
            "such as 1,310 is ambiguous."
        ),
        "positive": (
            "Code this label as +1 in every column that contains it. The option can be repeated."
        ),
        "times": (
            "With --bin-width, read the spike times from this column, or from several columns "
            "that each hold the times of one neuron."
        ),
        "clusters": (
            "With --bin-width and an array of spike times, read the neuron of each spike from "
            "this file or variable."
        ),
        "trials": (
            "With --kinetic, read the trial of each row from this column. No transition between "
            "two trials is fitted."
        ),
        "weights": (
            "Read the weight of each row from this column. Whole numbers are taken as counts of "
            "the row, and other numbers as survey weights."
        ),
    },
    "Output": {
        "out": "Save the fitted model to this file, which plefka sample and plefka infer can read.",
        "edges": "Write the couplings to this CSV file, with a row for each edge.",
        "plot": "Draw the network and the checks of the fit in this .pdf, .png or .svg file.",
        "resamples": (
            "Estimate 95% intervals for the couplings and fields from this many bootstrap "
            "resamples."
        ),
        "check": (
            "Score the fit on held-out rows. This is the default, and --no-check skips it to save "
            "time."
        ),
        "matrix": "Write the couplings to this CSV file as an adjacency matrix.",
        "coding": (
            "Choose the coding of the variables for --matrix: spin (±1), which is the default, or "
            "binary (0/1), whose couplings are four times as large."
        ),
        "stability": (
            "Report the centrality of each node, and how stable the centralities are when rows "
            "are dropped at random."
        ),
    },
    "Groups": {
        "group": (
            "Split the rows into two groups by this column, given by name or position. Fit a "
            "network to each group, and test whether the networks differ."
        ),
        "permutations": "Use this many permutations in the tests of --group. The default is 1,000.",
    },
}
_LISTS = dict.fromkeys(("columns", "exclude", "times"), "COLUMNS")
_LISTS |= {"missing": "VALUE", "positive": "LABEL"}


def with_help(name: str, *flags: str, **more: Any) -> Any:
    """Return the option for a parameter of the command, with its text and its panel."""
    panel = next(title for title, texts in _PANELS.items() if name in texts)
    text = _PANELS[panel][name]
    if "min" in more:  # the default, "<int range>", would leave the text a narrow column
        more["metavar"] = "N"
    elif name in _LISTS:  # the default is "<list[str]>"
        more["metavar"] = _LISTS[name]
    return typer.Option(*flags, help=text, rich_help_panel=panel, show_default=False, **more)
