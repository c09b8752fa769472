"""The public interface, which every release keeps.

After adding to it, run this file to write interface.txt anew. A name, an argument with a default or
a flag may appear; it refuses if anything has gone, moved or changed.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import typer

import plefka
from plefka._cli import app

PINNED = Path(__file__).with_name("interface.txt")
API = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
MODULES = (
    "plefka",
    "plefka.io",
    "plefka.papers",
    "plefka.plot",
    "plefka.units",
    "plefka.operators",
    "plefka.sklearn",
)
RESULTS = {  # which only the library constructs
    *("Fit", "Intervals", "Report", "SampledLogZ", "Solution", "Sweep", "Thermodynamics"),
    *("Training", "Alignment", "CategoricalTable", "Diagram", "NamedModel", "Table"),
    *(
        "Branch",
        "Transition",
        "History",
        "Minima",
        "Point",
        "Stability",
        "Answer",
        "Mixture",
        "Tempering",
        "Comparison",
        "Strength",
    ),
}


def signature(function):
    found = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in found.parameters.values() if x.name != "self"]
    return str(inspect.Signature(bare))


def public():
    """Each public object, by its dotted name."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def members(kind):
    own = [vars(base) for base in kind.__mro__[::-1] if base.__module__.startswith("plefka")]
    found = {name: value for names in own for name, value in names.items()}
    if dataclasses.is_dataclass(kind):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    return {name: value for name, value in sorted(found.items()) if is_documented(kind, name)}


@functools.cache
def hidden_patterns(module):
    """The names that the API reference leaves out of a module's section."""
    section = re.search(rf"^::: {module}\n(.*?)(?=^#|\Z)", API, re.M | re.S)[1]
    patterns = [x for x in re.findall(r'"!(\^[^_].*?)"', section) if "sklearn" not in x]  # modules
    return [*patterns, r"_(?!_call__)", r"set_.*_request"]


def is_documented(kind, name):
    """Whether the API reference shows this member. An override counts where it is declared."""
    home = next((m for m in MODULES[1:] if kind.__module__.startswith(m)), "plefka")
    for base in (plefka.units.AbstractUnits, plefka.operators.AbstractOperator):
        is_optional = hasattr(base, name) and name not in base.__abstractmethods__
        if kind is not base and issubclass(kind, base) and is_optional:
            return False
    return not any(re.match(pattern, name) for pattern in hidden_patterns(home))


def lines():
    for name, value in public():
        if not inspect.isclass(value):
            yield name + signature(value)
        elif issubclass(value, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in value)
        else:
            yield name + ("" if value.__name__ in RESULTS else signature(value.__init__))
            for member, found in members(value).items():
                method = getattr(value, member, None) if found is not None else None
                yield f"{name}.{member}" + (signature(method) if callable(method) else "")
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            flags = " ".join([*option.opts, *option.secondary_opts])
            default = "" if option.default is None else f" = {option.default}"
            yield f"plefka {name} {flags}{default}"


def arguments(line):
    """The positional ones with their defaults, and the others."""
    found = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    return (
        [(x.arg, value and ast.unparse(value)) for x, value in zip(*part, strict=True)]
        for part in [(found.args, defaults), (found.kwonlyargs, found.kw_defaults)]
    )


def keeps(old, new):
    """Whether every call that one line allows means the same under another."""
    if "(" not in old or not new.startswith(old[: old.index("(") + 1]):
        return old == new
    (placed, named), (now_placed, now_named) = arguments(old), arguments(new)
    starred = set(re.findall(r"\*+\w+", old)) <= set(re.findall(r"\*+\w+", new))
    before, after = {*placed, *named}, {*now_placed, *now_named}
    optional = all(default is not None or name in dict(before) for name, default in after - before)
    kept = all(name in dict(after) and (x is None or (name, x) in after) for name, x in before)
    order = [name for name, _ in now_placed[: len(placed)]] == [name for name, _ in placed]
    return starred and optional and kept and order


def broken(old, new):
    return [line for line in old if line not in new and not any(keeps(line, x) for x in new)]


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("f(a, b=1, d=0, *, c=2, e=None)", True),
        ("f(a=None, b=1, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_break_is_told_from_an_addition(new, holds):
    assert (broken(["f(a, b=1, *, c=2)", "x"], [new, "x"]) == []) == holds


def test_the_public_interface_is_the_pinned_one():
    assert list(lines()) == PINNED.read_text("utf-8").splitlines()


def test_nothing_else_is_exported():
    for module in map(importlib.import_module, MODULES[:-1]):
        names = {name for name in vars(module) if not name.startswith("_")}
        assert names - {"plot", "sklearn"} == set(module.__all__)
    assert plefka.plot is importlib.import_module("plefka.plot")


def test_every_public_name_has_a_docstring():
    objects = dict(public())
    for name, kind in dict(objects).items():
        if inspect.isclass(kind) and not issubclass(kind, enum.Enum):
            methods = [x for x, found in members(kind).items() if hasattr(found, "__get__")]
            objects |= {f"{name}.{method}": getattr(kind, method) for method in methods}
    assert len(objects) > 100
    assert [name for name, value in objects.items() if not inspect.getdoc(value)] == []


if __name__ == "__main__":
    if lost := broken(PINNED.read_text("utf-8").splitlines(), [*lines()]):
        sys.exit("\n".join(["These no longer hold:", *lost]))
    PINNED.write_text("".join(f"{line}\n" for line in lines()), "utf-8")
