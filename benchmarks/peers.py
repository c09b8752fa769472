"""The peers' environments. `peers.py [NAME ...]` installs those that are absent."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(os.environ.get("PEERS") or Path(__file__).parents[1] / ".venv-peers")
JAX = f"jax=={version('jax')}"  # so that no ratio is one between two versions of JAX

# Each peer's calls to pip. Some pin old libraries that are slower or no longer install.
RECIPES = {
    "PGMax": [[JAX, "numba"], ["--no-deps", "pgmax==0.6.1"]],
    "pyGMs": [["pygms==0.4.1"]],
    "JaxCont": [[JAX, "jaxcont==0.4.0"]],
    "thrml": [[JAX, "thrml==0.1.4"]],
    "dwave-samplers": [["dwave-samplers==1.8.*"]],
    "adabmDCA": [["torch==2.13.0"], ["adabmdca==1.0.0"]],
    "pydca": [
        ["numba", "biopython", "matplotlib", "requests", "scipy"],
        ["--no-deps", "pydca==1.23"],
    ],
    "EVcouplings": [["evcouplings==0.2.1", "numpy<2.3"]],
    "ConIII": [
        ["numpy==1.26.*", "scipy==1.11.*", "numba", "multiprocess", "matplotlib", "mpmath", "dill"],
        ["setuptools", "wheel"],
        ["--no-build-isolation", "--no-deps", "coniii==3.0.1"],
    ],
}


def interpreter(name):
    """The Python that has a peer, or None. The extra `dev` has those without a recipe."""
    if name == "glmnet":  # R's, which is installed by hand: Debian has r-cran-glmnet
        probe = shutil.which("Rscript") and ["Rscript", "-e", "library(glmnet)"]
        found = probe and not subprocess.run(probe, capture_output=True).returncode
        return sys.executable if found else None
    if name not in RECIPES:
        return sys.executable
    return FOLDER / name / "bin" / "python" if (FOLDER / name / "installed").exists() else None


def install(name):
    place = FOLDER / name
    place.mkdir(parents=True, exist_ok=True)
    pip = [place / "bin" / "python", "-m", "pip", "install", "--quiet"]
    commands = [[sys.executable, "-m", "venv", place], *(pip + call for call in RECIPES[name])]
    with (place / "install.log").open("w") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | {"CONDA_PREFIX": str(place)}}
        if any(subprocess.run(command, **options).returncode for command in commands):
            print(f"{name} did not install, and will show as missing. See {log.name}", flush=True)
        else:
            (place / "installed").touch()


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        if interpreter(name) is None:
            print(f"Installing {name}", flush=True)
            install(name)
