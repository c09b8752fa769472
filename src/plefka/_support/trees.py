"""The names of the parts of a pytree, such as `solution.means`."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax


def named_nodes(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tree and every node in it, parents first, and leaves in JAX's order.

    A class can set `_unnamed_part` to a field whose arrays it offers as its own attributes. So an
    `Ising` model's matrix is named `couplings`, as users know it, and not `operator.couplings`.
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
    """The leaves among `named_nodes`."""
    return [item for item in named_nodes(tree, name) if jax.tree_util.all_leaves([item[1]])]


def is_private(name: str) -> bool:
    """Whether any step of the name starts with an underscore."""
    return "._" in f".{name}"
