"""Saving and loading of models, fits and trainings.

The format is safetensors, with a JSON description in the header. docs/saving.md specifies it.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._fit.result import FIT_ARRAYS, FIT_TEXT, Fit
from .._models.belief_network import BeliefNetwork
from .._models.factor_graph import FactorGraph
from .._models.ising import Ising
from .._models.k_pairwise import KPairwise
from .._models.kinetic_ising import KineticIsing, check_chain
from .._models.model import AbstractModel, Model, check_model
from .._models.potts import Potts
from .._models.rbm import RBM
from .._models.sparse import SparseIsing
from .._models.triplets import TripletIsing
from .._support.arrays import is_concrete, unchecked
from .._train.training import TRAINING_ARRAYS, TRAINING_LISTS, Training
from ..operators._factors import Factors
from ..units import Categorical
from ._files import naming
from ._parts import describe, rebuild
from ._tensors import Format

FORMAT_VERSION = 1


class _Family(NamedTuple):
    """The specification of how one family of models is saved and rebuilt."""

    kind: Any
    names: tuple[str, ...]  # the attributes that are saved, in the order that `build` takes them
    build: Callable | None = None  # by default the class itself


def _factor_graph(cardinalities: tuple, scopes: tuple, tables: Any, *rest: Any) -> FactorGraph:
    units, factors = Categorical(max(cardinalities)), Factors(tables, cardinalities, scopes)
    return unchecked(FactorGraph, units, factors, *rest)


_ARRAYS = ("couplings", "fields", "offset")
_FAMILIES = {
    "ising": _Family(Ising, _ARRAYS),
    "sparse-ising": _Family(SparseIsing, ("edges", *_ARRAYS)),
    "rbm": _Family(RBM, ("weights", "visible_fields", "hidden_fields", "offset")),
    "potts": _Family(Potts, _ARRAYS),
    "triplet-ising": _Family(TripletIsing, ("triplets", "strengths", *_ARRAYS)),
    "k-pairwise": _Family(KPairwise, ("couplings", "fields", "potential", "offset")),
    "factor-graph": _Family(
        FactorGraph, ("cardinalities", "scopes", "tables", "fields", "offset"), _factor_graph
    ),
    "belief-network": _Family(BeliefNetwork, ("weights", "biases")),
    "kinetic-ising": _Family(KineticIsing, ("couplings", "fields")),
    # `Model` must come last, because most of the other classes are its subclasses.
    "model": _Family(Model, ("units", "operator", "fields", "offset"), partial(unchecked, Model)),
}
_FORMAT = Format(
    "plefka",
    FORMAT_VERSION,
    foreign=(
        "The file is not a plefka model. Use a file that was saved by plefka fit --out or plefka "
        "contacts --model, or in Python by plefka.io.save."
    ),
    remedy="Copy it again from its source, or save the model again.",
)


class Saved(NamedTuple):
    """The contents of a saved file."""

    model: Any
    fit: Fit | None
    training: Training | None
    run: dict[str, Any] | None  # the settings of the command that wrote a checkpoint


def save(path: str | os.PathLike, model: AbstractModel | KineticIsing | Fit | Training) -> None:
    """Save a model, a `Fit` or a `Training` to a safetensors file.

    The file is replaced atomically, so a failure leaves any existing file unchanged. Every later
    release of plefka can load it.

    Args:
        path: The file to write.
        model: A model, a `Fit` or a `Training`. A `Fit` is saved with its column names, labels and
            settings. A `Training` is saved with the state that is needed to resume it.

    Raises:
        ValueError: If the model has user-defined units or a user-defined operator, or if this is
            called on traced values under `jit`, `vmap` or `grad`.

    Examples:
        >>> model = pf.Ising([[0.0, 0.5], [0.5, 0.0]], [0.25, -1.0])
        >>> pf.io.save("model.safetensors", model)
        >>> pf.io.load("model.safetensors").fields.tolist()
        [0.25, -1.0]
    """
    write_saved(path, model)


def load(path: str | os.PathLike) -> Any:
    """Load the model from a file that `save` wrote.

    Float64 arrays are rounded to float32 unless JAX's 64-bit mode is enabled.

    Args:
        path: The file to read. It may hold a model, a `Fit` or a `Training`.

    Returns:
        The model alone. Use `load_fit` or `load_training` to get the whole `Fit` or `Training`.

    Raises:
        ValueError: If the file is not a plefka model, is damaged, or needs a newer plefka.

    Examples:
        >>> pf.io.save("model.safetensors", pf.Ising([[0.0, 0.5], [0.5, 0.0]]))
        >>> pf.io.load("model.safetensors").couplings.tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """
    return read_saved(path).model


def load_fit(path: str | os.PathLike) -> Fit:
    """Load a fit from a file that `save` wrote.

    Args:
        path: The file to read.

    Returns:
        The `Fit`: the model, with its names, its coding and the settings of the fit.

    Raises:
        ValueError: If the file does not hold a fit, or cannot be read.
    """
    return _required(read_saved(path).fit, path, "fit")


def load_training(path: str | os.PathLike) -> Training:
    """Load a `Training` from a file that `save` wrote, so that it can be resumed.

    Args:
        path: The file to read.

    Returns:
        The `Training`. To resume it, pass it to `plefka.train` with the same arguments as before.

    Raises:
        ValueError: If the file does not hold a `Training`, or cannot be read.
    """
    return _required(read_saved(path).training, path, "training")


def _required(part: Any, path: str | os.PathLike, name: str) -> Any:
    if part is None:
        raise ValueError(
            f"{os.fspath(path)} holds a model that was saved without a {name}. Read it with "
            "plefka.io.load."
        )
    return part


def write_saved(path: str | os.PathLike, source: Any, run: dict[str, Any] | None = None) -> None:
    """Save as `save` does. For a `Training`, also store `run`, the settings of the command."""
    model = source.model if isinstance(source, Fit | Training) else source
    if not is_concrete(source):
        raise ValueError("A traced model cannot be saved. Call save outside jit, vmap and grad.")
    _check(jax.device_get(model), values=True)
    family = next(name for name, x in _FAMILIES.items() if isinstance(model, x.kind))
    arrays: dict[str, Any] = {}
    about: dict[str, Any] = {"family": family}
    for name in _FAMILIES[family].names:
        if (described := describe(getattr(model, name), name, arrays)) is not None:
            about[name] = described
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
    """Load everything that `write_saved` wrote."""
    with naming(path):
        arrays, about = _read(path)
        family = _FAMILIES[about["family"]]
        model = (family.build or family.kind)(
            *(rebuild(about.get(name), name, arrays) for name in family.names)
        )
        # A family's constructor checks the values, but a custom `build` function does not.
        _check(model, values=family.build is not None)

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
            f"The file holds a model of the family {about['family']!r}, which needs a newer "
            "version of plefka. Upgrade plefka."
        )
    return arrays, about
