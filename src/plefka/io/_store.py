"""Models on disk: a safetensors file, with a JSON description in its header. See docs/files.md."""

import hashlib
import json
import os
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import is_concrete
from .._fit.result import Fit
from .._models.base import AbstractModel, check_model
from .._models.ising import Ising
from .._models.potts import Potts
from .._models.rbm import RBM
from .._models.sparse import SparseIsing
from .._models.triplets import TripletIsing
from ._files import naming, read_unzipped, write_atomically

FORMAT_VERSION = 1
_FAMILIES: dict[str, Any] = {
    "ising": Ising,
    "sparse-ising": SparseIsing,
    "rbm": RBM,
    "potts": Potts,
    "triplet-ising": TripletIsing,
}
_FIT_ARRAYS = (
    "converged",
    "residual",
    "rootless",
    "n_samples",
    "pseudocount",
    "l2",
    "l1",
    "_tol",
    "_mask",
    "_signature",
)
_FIT_TEXT = ("method", "reason", "names", "coding", "notes")
_DAMAGED = "Copy it again from its source, or save the model again."


def save(path: str | os.PathLike, model: AbstractModel | Fit) -> None:
    """Write a model, or a fit with its names, coding and settings. A failure changes no file."""
    import safetensors.numpy

    fit, model = (model, model.model) if isinstance(model, Fit) else (None, model)
    if not is_concrete(model):
        raise ValueError("A traced model cannot be saved. Call save outside jit, vmap and grad.")
    check_model(model, values=True)
    family = next(name for name, kind in _FAMILIES.items() if isinstance(model, kind))
    arrays = {part.name: getattr(model, part.name) for part in fields(_FAMILIES[family])}
    about: dict[str, Any] = {"family": family, "written_by": f"plefka {version('plefka')}"}
    if fit is not None:
        arrays |= {_key(name): getattr(fit, name) for name in _FIT_ARRAYS}
        about["fit"] = {name: getattr(fit, name) for name in _FIT_TEXT}
    arrays = {name: np.array(x, order="C") for name, x in arrays.items() if x is not None}
    text = json.dumps(about)
    header = {"format": "plefka", "version": str(FORMAT_VERSION), "about": text}
    write_atomically(
        path, safetensors.numpy.save(arrays, header | {"sha256": _digest(arrays, text)})
    )


def load(path: str | os.PathLike) -> Any:
    """Read the model of any file that `save` wrote. Float64 needs JAX's 64-bit mode to stay so."""
    return load_either(path)[0]


def load_fit(path: str | os.PathLike) -> Fit:
    """Read a saved fit: the model, with its names, its coding and how it was fitted."""
    fit = load_either(path)[1]
    if fit is None:
        raise ValueError(f"{os.fspath(path)} holds a model that was saved without a fit. Use load.")
    return fit


def load_either(path: str | os.PathLike) -> tuple[Any, Fit | None]:
    """The model, and the fit if one was saved."""
    with naming(path):
        arrays, about = _read(read_unzipped(path))
        family = _FAMILIES[about["family"]]
        model = family(**{part.name: arrays[part.name] for part in fields(family)})
    if "fit" not in about:
        return model, None
    numbers = jax.tree.map(jnp.asarray, {name: arrays.get(_key(name)) for name in _FIT_ARRAYS})
    return model, Fit(model, **numbers, **{name: _tuples(about["fit"][name]) for name in _FIT_TEXT})


def is_safetensors(content: bytes) -> bool:
    """Whether it starts with a header's length, and then its JSON."""
    return content[5:9] == b"\0\0\0{"


def _key(name: str) -> str:
    return "fit." + name.lstrip("_")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _digest(arrays: dict[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def _read(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    import safetensors.numpy

    foreign = "It is not a plefka model file. Write one with plefka fit --out or plefka.io.save."
    if len(content) > 8 and content[8:9] != b"{":
        raise ValueError(foreign)
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    except ValueError:
        raise ValueError(
            f"It is cut off or damaged in its header ({len(content)} bytes). {_DAMAGED}"
        ) from None
    header = header.get("__metadata__") or {}
    if header.get("format") != "plefka" or not str(header.get("version")).isdecimal():
        raise ValueError(foreign)
    if int(header["version"]) > FORMAT_VERSION:
        raise ValueError(
            f"It has format version {header['version']}, which is newer than this plefka's "
            f"{FORMAT_VERSION}. Upgrade plefka."
        )
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError:
        raise ValueError(
            f"It is cut off or damaged in its arrays ({len(content)} bytes). {_DAMAGED}"
        ) from None
    if _digest(arrays, header.get("about", "")) != header.get("sha256"):
        raise ValueError(f"It is damaged: its content does not match its checksum. {_DAMAGED}")
    about = json.loads(header["about"])
    if about["family"] not in _FAMILIES:
        raise ValueError(
            f"It holds a model of the newer family {about['family']!r}. Upgrade plefka."
        )
    return arrays, about
