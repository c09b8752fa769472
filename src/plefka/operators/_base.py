"""The one function that defines an operator."""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.trees import offers
from ._applied import AppliedLinks
from ._links import Links


class AbstractOperator(eqx.Module):
    """Couplings W that are symmetric, with a zero diagonal. Subclass it and write `apply`.

    Array fields of the subclass are parameters that can be differentiated, batched and trained.
    `Weiss` and `TAP` need only `apply`. For all else W is built from n products, in n² memory.
    One extra is optional, and spares `Bethe` and the sampler that:

    - `pairs(n)`: `(edges, couplings)`, as `Sparse` takes them.
    """

    @abc.abstractmethod
    def apply(self, x: Float[Array, " n"], power: int = 1) -> Float[Array, " n"]:
        """`(W**power) @ x`, with an elementwise power."""

    def _links(self, n: int) -> Links:
        """Override this to give more than products."""
        return AppliedLinks(self, n, self._block())

    def _block(self) -> tuple[int, ...]:
        """`(q,)` if each pair has a q × q block."""
        return ()

    def _constrained(self) -> Self:
        return self

    def _check(self, shape: tuple[int, ...], values: bool) -> None:
        """Refuse bad shapes, fields that do not suit them and, if asked, bad concrete values."""

    def _check_size(self, n: int, shape: tuple[int, ...]) -> None:
        if shape[:1] != (n,) or (self._block() and shape[1:] != self._block()):
            size = f"{n} units" + "".join(f" of {q} entries" for q in self._block())
            raise ValueError(
                f"This {type(self).__name__} couples {size}, but is given shape {shape}. Put the "
                "units on the first axis, with an image flattened, and use jax.vmap for a batch."
            )

    def _apply(self, x: ArrayLike, power: int) -> Array:
        """`apply` for an operator that has its own links."""
        array = jnp.asarray(x)
        self._check(array.shape[: 1 + len(self._block())], False)
        return self._constrained()._links(len(array)).raised(power).product(array)


def links_of(operator: AbstractOperator, n: int) -> Links:
    """The operator for n units. A subclass's own `apply` voids all that it inherits."""
    kind: Any = type(operator) if offers(operator, "_links", "apply") else AbstractOperator
    return kind._links(operator, n)


def check_operator(operator: AbstractOperator, shape: tuple[int, ...], values: bool) -> None:
    """Refuse an operator that is malformed, or does not suit fields of this shape."""
    operator._check(shape, values)


def with_valid_tangents(operator: AbstractOperator) -> AbstractOperator:
    """The same operator, whose derivatives keep it symmetric, with a zero diagonal."""
    return operator._constrained()


class Scaled(AbstractOperator):
    """The couplings of a model that has been divided by T."""

    links: Links

    def apply(self, x: Array, power: int = 1) -> Array:
        return self.links.raised(power).product(x)

    def _links(self, n: int) -> Links:
        return self.links
