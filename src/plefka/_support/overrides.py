"""Removal of inherited closed forms from a subclass that overrides a defining method."""

import inspect
from collections.abc import Iterable


def drop_inherited(cls: type, base: type, defining: str, derived: Iterable[str]) -> None:
    """Reset the `derived` members to the defaults of `base`, if `cls` overrides `defining`.

    A parent class's closed forms are correct only for its definition of the method `defining`. So a
    subclass that overrides that method loses them, unless it defines them again. A member that
    `base` does not have becomes None.
    """
    definers = [kind for kind in cls.__mro__ if defining in vars(kind) and kind is not base]
    if len(definers) < 2:
        return
    newer = cls.__mro__[: cls.__mro__.index(definers[0]) + 1]
    written = {name for kind in newer for name in (*vars(kind), *inspect.get_annotations(kind))}
    for name in set(derived) - written:
        setattr(cls, name, inspect.getattr_static(base, name, None))


def public_members(*bases: type) -> set[str]:
    """Return the names of the public methods and properties that these classes define."""
    return {name for base in bases for name in vars(base) if not name.startswith("_")}
