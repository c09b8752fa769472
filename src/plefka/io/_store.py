"""Models on disk: a safetensors file, with a JSON description in its header. See docs/files.md."""

import os
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._fit.result import FIT_ARRAYS, FIT_TEXT, Fit
from .._models.base import AbstractModel, check_model, has_own_apply
from .._models.belief_network import BeliefNetwork
from .._models.factor_graph import FactorGraph
from .._models.ising import Ising
from .._models.kinetic_ising import KineticIsing, check_chain
from .._models.model import Model
from .._models.potts import Potts
from .._models.rbm import RBM
from .._models.sparse import SparseIsing
from .._models.triplets import TripletIsing
from .._support.arrays import is_concrete, unchecked
from .._train.training import TRAINING_ARRAYS, TRAINING_LISTS, Training
from ._files import naming
from ._parts import describe, not_built_in, rebuild
from ._tensors import Format

FORMAT_VERSION = 1
_FAMILIES: dict[str, Any] = {
    "ising": Ising,
    "sparse-ising": SparseIsing,
    "rbm": RBM,
    "potts": Potts,
    "triplet-ising": TripletIsing,
    "factor-graph": FactorGraph,
    "model": Model,
    "belief-network": BeliefNetwork,
    "kinetic-ising": KineticIsing,
}
# The fields that are described in JSON.
_PARTS: dict[Any, Any] = {Model: ("units", "operator"), FactorGraph: ("cardinalities", "scopes")}
_PARTS[BeliefNetwork] = ("weights", "biases")
_FORMAT = Format(
    "plefka",
    FORMAT_VERSION,
    foreign="It is not a plefka model file. Write one with plefka fit --out or plefka.io.save.",
    remedy="Copy it again from its source, or save the model again.",
)


class Saved(NamedTuple):
    """What a file holds."""

    model: Any
    fit: Fit | None
    training: Training | None
    run: dict[str, Any] | None  # the settings of the command that wrote a checkpoint


def save(path: str | os.PathLike, model: AbstractModel | KineticIsing | Fit | Training) -> None:
    """Write a model, a fit with its names and settings, or a training that can be taken up again.

    A failure changes no file.
    """
    write_saved(path, model)


def load(path: str | os.PathLike) -> Any:
    """Read the model of any file that `save` wrote. Float64 needs JAX's 64-bit mode to stay so."""
    return read_saved(path).model


def load_fit(path: str | os.PathLike) -> Fit:
    """Read a saved fit: the model, with its names, its coding and how it was fitted."""
    return _required(read_saved(path).fit, path, "fit")


def load_training(path: str | os.PathLike) -> Training:
    """Read a saved training, to pass to `train` with the arguments that it was made with."""
    return _required(read_saved(path).training, path, "training")


def _required(part: Any, path: str | os.PathLike, name: str) -> Any:
    if part is None:
        raise ValueError(
            f"{os.fspath(path)} holds a model that was saved without a {name}. Use load."
        )
    return part


def write_saved(path: str | os.PathLike, source: Any, run: dict[str, Any] | None = None) -> None:
    """`save`, with the settings of a run."""
    model = source.model if isinstance(source, Fit | Training) else source
    if not is_concrete(source):
        raise ValueError("A traced model cannot be saved. Call save outside jit, vmap and grad.")
    _check(jax.device_get(model), values=True)
    family = next(name for name, kind in _FAMILIES.items() if isinstance(model, kind))
    arrays = {part.name: getattr(model, part.name) for part in fields(_FAMILIES[family])}
    about: dict[str, Any] = {"family": family}
    if isinstance(model, AbstractModel) and has_own_apply(model):
        raise not_built_in(model)
    for name in _PARTS.get(_FAMILIES[family], ()):
        about[name] = describe(arrays.pop(name), name, arrays)
    if isinstance(source, Fit):
        arrays |= {_key("fit", name): getattr(source, name) for name in FIT_ARRAYS}
        about["fit"] = {_key(name): getattr(source, name) for name in FIT_TEXT}
    if isinstance(source, Training):
        arrays |= {_key("training", name): getattr(source, name) for name in TRAINING_ARRAYS}
        for name in TRAINING_LISTS:
            arrays |= {_key("training", name, k): x for k, x in enumerate(getattr(source, name))}
        about["training"] = {"run": run}
    _FORMAT.write(path, {name: x for name, x in arrays.items() if x is not None}, about)


def read_saved(path: str | os.PathLike) -> Saved:
    """All that `write_saved` wrote."""
    with naming(path):
        arrays, about = _read(path)
        family = _FAMILIES[about["family"]]
        parts: dict[str, Any] = {
            x.name: None if x.name[0] == "_" else rebuild(about.get(x.name), x.name, arrays)
            for x in fields(family)
        }
        model = unchecked(family, *parts.values()) if family in _PARTS else family(**parts)
        _check(model, values=family in _PARTS)

    def array(*key: Any) -> Any:
        return jax.tree.map(jnp.asarray, arrays.get(_key(*key)))

    if "fit" in about:
        parts = {name: array("fit", name) for name in FIT_ARRAYS}
        parts |= {name: _tuples(about["fit"].get(_key(name), [])) for name in FIT_TEXT}
        return Saved(model, Fit(model, **parts), None, None)
    if "training" in about:
        parts = {name: array("training", name) for name in TRAINING_ARRAYS}
        for name in TRAINING_LISTS:
            count = sum(key.startswith(_key("training", name, "")) for key in arrays)
            parts[name] = [array("training", name, k) for k in range(count)]
        return Saved(model, None, Training(model, **parts), about["training"]["run"])
    return Saved(model, None, None, None)


def _check(model: Any, values: bool) -> None:
    if isinstance(model, KineticIsing):
        check_chain(model)
    else:
        check_model(model, values=values)


def _key(*parts: Any) -> str:
    return ".".join(str(part).lstrip("_") for part in parts)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _read(path: str | os.PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays, about = _FORMAT.read(path)
    if about["family"] not in _FAMILIES:
        raise ValueError(
            f"It holds a model of the newer family {about['family']!r}. Upgrade plefka."
        )
    return arrays, about
