"""The folder in which a sweep saves its finished chunks, so that it can be resumed.

Each chunk file records which sweep it belongs to. docs/batching.md describes the format.
"""

import contextlib
import functools
import hashlib
import math
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._support.checks import warn
from .._support.device import default_device
from .._support.fingerprint import fingerprint
from ..io._files import naming
from ..io._tensors import Format, NewerFormatError
from .block import Block
from .grid import plain

_FORMAT = Format("plefka-sweep", 1, "It is not a chunk file of a sweep.", "")
_LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "numpy", "scipy")
_REMEDY = "Rerun with the original function and arguments, or use another folder."


def describe(blocks: list[Block], key: PRNGKeyArray) -> dict[str, Any]:
    """Return the description that identifies a sweep, which is saved with each chunk.

    Two `trace` digests can be compared only if their `environment` digests are equal.
    """
    grid = blocks[0].grid
    *axes, (_, seeds) = grid.axes.items()
    traces = [(block.jaxpr, sorted(block.layout)) for block in blocks]
    libraries = [version(name) for name in _LIBRARIES]
    machine = platform.machine(), platform.python_version(), default_device().device_kind
    return {
        "grid": [[name, [_label(value) for value in values]] for name, values in axes],
        "seeds": len(seeds),
        "key": np.asarray(jax.random.key_data(key)).tolist(),
        "trace": fingerprint(traces, jax.tree.leaves(grid.tables)),
        "environment": fingerprint(_source_digest(), libraries, machine),
    }


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def save(
    folder: Path, about: dict[str, Any], indices: np.ndarray, arrays: dict[str, np.ndarray]
) -> None:
    """Write one chunk to the folder."""
    tensors = {name: _storable(array) for name, array in arrays.items()}
    _FORMAT.write(
        folder / f"chunk-{indices[0]:010}.safetensors", tensors | {"index": indices}, about
    )


def save_first(
    folder: Path, about: dict[str, Any], indices: np.ndarray, arrays: dict[str, np.ndarray]
) -> None:
    """Write a sweep's first chunk, or raise an error if another sweep has claimed the folder."""
    from filelock import FileLock

    with FileLock(lock := folder / ".lock"):
        first = min(folder.glob("chunk-*.safetensors"), default=None)
        saved = about if first is None else _FORMAT.read(first)[1]
        if is_ours := all(saved[name] == value for name, value in about.items()):
            save(folder, about, indices, arrays)
    with contextlib.suppress(OSError):
        lock.unlink()  # From now on, the first chunk shows which sweep owns the folder.
    if not is_ours:
        raise ValueError(
            f"Another sweep has begun to write in {folder}. Give each sweep a separate folder."
        )


def resume(folder: Path, about: dict[str, Any], blocks: list[Block]) -> None:
    """Load the saved results into their blocks.

    If the folder belongs to a different sweep, raise an error and leave the folder unchanged.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(
            f"{folder} is a file. Pass the path of a folder, which need not exist yet."
        )
    folder.mkdir(parents=True, exist_ok=True)
    owners = np.empty(blocks[0].grid.size, np.int32)
    for number, block in enumerate(blocks):
        owners[block.indices] = number
    damaged, differences = {}, set()
    for path in sorted(folder.glob("chunk-*.safetensors")):
        with naming(path):
            try:
                tensors, saved = _FORMAT.read(path)
            except NewerFormatError:
                raise
            except ValueError as error:
                damaged[path] = str(error).strip()
                continue
            _check_settings(saved, about)
            differences |= _restore(tensors, blocks, owners)
            if saved["trace"] != about["trace"]:
                if saved["environment"] == about["environment"]:
                    raise ValueError(
                        "This chunk is from a sweep of another function, or the values that the "
                        f"function closes over or takes from the grid have changed. {_REMEDY}"
                    )
                differences.add("they could not be checked against the function")
    if any(len(block.pending) for block in blocks) and not os.access(folder, os.W_OK):
        raise ValueError(
            f"{folder} cannot be written to. Change its permissions, or use a copy of it."
        )
    if differences:
        listed = "; ".join(sorted(differences))
        warn(
            f"Reusing the results in {folder}, which were computed with other software versions or "
            f"hardware: {listed}."
        )
    for path, cause in damaged.items():
        warn(
            f"{path}: {cause} The file is renamed to end in .damaged, and its experiments will "
            "run again."
        )
        path.replace(path.with_suffix(".damaged"))


def _label(value: Any) -> Any:
    """Return a JSON label for a grid value, which stays the same across upgrades.

    A value that is not a number, a string or None gets an empty label. The `trace` digest covers
    it.
    """
    value = plain(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else {}


def _check_settings(saved: dict[str, Any], about: dict[str, Any]) -> None:
    def same(old: Any, new: Any) -> bool:
        if isinstance(old, list) and isinstance(new, list):
            return old == new or (len(old) == len(new) and all(map(same, old, new)))
        if isinstance(old, float) and isinstance(new, float):
            # An upgrade may change the rounding of values such as those from `linspace`.
            return math.isclose(old, new, rel_tol=1e-6)
        return bool(old == new)

    for name in ("grid", "seeds", "key"):
        if not same(saved[name], about[name]):
            old, new = (str(x[name]) for x in (saved, about))
            old, new = (text if len(text) < 200 else f"{text[:200]}..." for text in (old, new))
            raise ValueError(f"This chunk is from a sweep with {name} {old}, not {new}. {_REMEDY}")


def _restore(tensors: dict[str, np.ndarray], blocks: list[Block], owners: np.ndarray) -> set[str]:
    """Store a saved chunk in its blocks, and return a description of each array that it lacks.

    Only the fields of plefka's classes may differ from the saved ones. Any other difference is an
    error.
    """
    indices, lacking = tensors.pop("index"), set()
    for number in np.unique(owners[indices]):
        block, rows, arrays = blocks[number], owners[indices] == number, {}
        wanted = {name: _storable(array[:1]) for name, array in block.arrays.items()}
        for name in sorted(tensors.keys() | wanted.keys()):
            before, now = _kind(tensors.get(name)), _kind(wanted.get(name))
            if before == now:
                like = block.arrays[name]
                saved = tensors[name][rows].view(like.dtype)
                arrays[name] = saved.reshape(len(saved), *like.shape[1:])
            elif not name.startswith(block.internal):
                raise ValueError(
                    f"This chunk is from a sweep with other results: {name} was {before}, and is "
                    f"now {now}. {_REMEDY}"
                )
        block.store(indices[rows], arrays)
        lacking |= {
            f"they lack {name}, which is set to NaN or zero" for name in wanted.keys() - arrays
        }
    return lacking


def _kind(rows: np.ndarray | None) -> str:
    return "absent" if rows is None else f"{rows.dtype}{list(rows.shape[1:])}"


def _storable(array: np.ndarray) -> np.ndarray:
    """Return the array in a form that safetensors can store.

    An array of an unsupported dtype, such as a complex one, is stored with a last axis of bytes.
    """
    return array if array.dtype.kind in "biuf" else np.array(array[..., None]).view(np.uint8)
