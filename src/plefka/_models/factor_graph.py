"""The factor graph, a model defined by tables over groups of discrete variables."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, concrete, float_dtype, is_concrete
from .._support.checks import check_count, check_instance
from ..operators._couplings import Scopes
from ..operators._factors import Factors, check_entries
from ..units._categorical import Categorical, check_categories
from ..units._clamp import NEVER
from .model import Model


class FactorGraph(Model):
    """A discrete model that is a product of factors, each a table over a group of variables.

    The log-weight of a state is the sum of the entries that it selects from the factors' tables.
    The states of a variable are integers from 0. The means are the probabilities of the states, of
    shape `(n, q)`, where q is the largest cardinality.

    `Exact`, `Bethe`, `Kikuchi`, `infer` and the samplers all support factor graphs. So does
    `Weiss`, unless an entry of -inf makes its free energy infinite.

    Args:
        cardinalities: The number of states of each variable.
        factors: A `(variables, log_table)` pair for each factor. The table holds log-weights, and
            has one axis for each of the variables. An entry of -inf forbids that combination of
            states.

    Attributes:
        fields: The sum of the single-variable factors, of shape `(n, q)`. Entries beyond a
            variable's number of states are -inf.
        offset: The sum of the factors that have no variables.
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self, cardinalities: Sequence[int], factors: Iterable[tuple[Sequence[int], ArrayLike]]
    ) -> None:
        if np.ndim(cardinalities) != 1 or not len(cardinalities):
            raise ValueError("cardinalities must list each variable's number of states.")
        sides = tuple(check_count(x, "A cardinality") for x in cardinalities)
        check_instance(factors, Iterable, "factors", "[((0, 1), log_table)]")
        factors = list(factors)
        given = [_checked(k, factor, sides) for k, factor in enumerate(factors)]
        dtype = float_dtype(*(table for _, table in factors))
        library: Any = np if is_concrete([table for _, table in given]) else jnp

        def flat(chosen: list) -> Any:
            return library.concatenate([np.zeros(0, dtype), *(library.ravel(x) for _, x in chosen)])

        alone, constant = ([x for x in given if len(x[0]) == size] for size in (1, 0))
        runs = [v * max(sides) + np.arange(sides[v]) for (v,), _ in alone]
        places, shape = np.concatenate([np.zeros(0, int), *runs]), (len(sides), max(sides))
        size = {"minlength" if library is np else "length": math.prod(shape)}
        unary = library.bincount(places, flat(alone), **size).reshape(shape)
        fields = library.where(np.arange(shape[1])[None] < np.c_[[*sides]], unary, -np.inf)
        check_categories(fields)
        joint = [x for x in given if len(x[0]) > 1]
        tables = cast(library.maximum(flat(joint), NEVER), dtype)
        terms = Factors(tables, sides, tuple(scope for scope, _ in joint))
        super().__init__(Categorical(shape[1]), terms, fields.astype(dtype), flat(constant).sum())

    @property
    def cardinalities(self) -> tuple[int, ...]:
        """The number of states of each variable."""
        return self.operator.cardinalities

    @property
    def scopes(self) -> Scopes:
        """The variables of each factor that has two or more variables."""
        return self.operator.scopes

    @property
    def tables(self) -> Float[Array, " entries"]:
        """The tables of the factors in `scopes`, flattened and joined, with -1e30 for -inf."""
        return self.operator.tables

    @property
    def factors(self) -> list[tuple[tuple[int, ...], Array]]:
        """The `(variables, log_table)` pair of each factor of two or more variables, in order."""
        shapes = [[self.cardinalities[v] for v in scope] for scope in self.scopes]
        ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
        flat = jnp.where(self.tables <= NEVER / 2, -jnp.inf, self.tables)
        tables = (flat[slice(*x)].reshape(shape) for x, shape in zip(ends, shapes, strict=True))
        return list(zip(self.scopes, tables, strict=True))

    def _size(self, batch_axes: int) -> str:
        return f"{len(self.cardinalities):,} variables, {len(self.scopes):,} factors"


def _checked(number: int, factor: Any, sides: tuple[int, ...]) -> tuple[tuple[int, ...], Any]:
    name = f"Factor {number}"
    if not isinstance(factor, tuple | list) or len(factor) != 2:
        raise ValueError(f"{name} is not a pair. Pass (variables, log_table).")
    listed = np.atleast_1d(factor[0]).tolist()
    scope = tuple(check_count(v, f"A variable of factor {number}", 0) for v in listed)
    if len(set(scope)) < len(scope) or max(scope, default=0) >= len(sides):
        raise ValueError(
            f"{name} has the variables {scope}. They must be distinct, and numbered from 0 to "
            f"{len(sides) - 1}."
        )
    table, shape = as_array(factor[1], name), tuple(sides[v] for v in scope)
    if table.shape != shape:
        raise ValueError(
            f"{name} has a table of shape {table.shape}, but its variables need shape {shape}."
        )
    check_entries(table, name)
    if (known := concrete(table)) is not None and np.all(known <= NEVER / 2):
        raise ValueError(f"No state is possible: factor {number} is all -inf. Correct its table.")
    return scope, table
