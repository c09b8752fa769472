"""The names of the parts of a pytree, such as `solution.means`."""

from collections.abc import Iterator
from typing import Any

import jax


def named_nodes(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tree and all within it, parents first, and leaves in the order of `jax.tree.leaves`."""
    yield name, tree
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if path:
            step = jax.tree_util.keystr(path, simple=True)
            yield from named_nodes(child, f"{name}.{step}" if name else step)


def named_leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    """The leaves among `named_nodes`."""
    return [item for item in named_nodes(tree, name) if jax.tree_util.all_leaves([item[1]])]


def is_private(name: str) -> bool:
    """Whether any step of the name starts with an underscore."""
    return "._" in f".{name}"
