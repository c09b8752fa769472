"""Dotted names for the parts of a pytree, such as `solution.means`."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax


def named_nodes(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and value of the tree and of each node, parents first and in JAX's order.

    A class can set `_unnamed_part` to the name of a field whose arrays it exposes as attributes.
    That field is then left out of the names. For example, the matrix of an `Ising` model is named
    `couplings`, as users know it, and not `operator.couplings`.
    """
    yield name, tree
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if not path:
            continue
        step = jax.tree_util.keystr(path, simple=True)
        if step == getattr(type(tree), "_unnamed_part", None):
            yield from itertools.islice(named_nodes(child, name), 1, None)
        else:
            yield from named_nodes(child, f"{name}.{step}" if name else step)


def named_leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    """Return the name and value of each leaf, with the names that `named_nodes` gives."""
    return [item for item in named_nodes(tree, name) if jax.tree_util.all_leaves([item[1]])]


def is_private(name: str) -> bool:
    """Return whether any component of a dotted name starts with an underscore."""
    return "._" in f".{name}"
