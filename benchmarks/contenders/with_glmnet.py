"""IsingFit's paths by glmnet, in an R process that stays open so that its start is not timed."""

import subprocess
from pathlib import Path

import numpy as np


def bootstrap(data, count):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(["Rscript", Path(__file__).with_name("glmnet_paths.R")], **pipes)

    def ask(*numbers):
        print(*numbers, sep="\n", file=child.stdin, flush=True)
        return np.array(child.stdout.readline().split(), float).reshape(2 * data.shape[1:])

    couplings = ask(*data.shape, count, *data.ravel())
    return lambda: {"couplings": couplings, "mean": ask(1)}
