"""The public interface, which every release keeps.

After adding to it, run this file to write interface.txt anew. A name, an argument with a default or
a flag may appear; it refuses if anything has gone, moved or changed.
"""

import ast
import dataclasses
import doctest
import enum
import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

import jax
import numpy as np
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


def documented():
    """Each public function, class, method and property, with the docstring written in it."""
    for name, value in public():
        yield name, value, vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        if inspect.isclass(value) and not issubclass(value, enum.Enum):
            for member, found in members(value).items():
                if hasattr(found, "__get__"):
                    yield f"{name}.{member}", found, found.__doc__


def test_every_public_name_has_a_docstring_that_is_not_inherited():
    found = [*documented()]
    assert len(found) > 300
    # A dataclass with no docstring is given its signature as one.
    assert [name for name, _, text in found if not text or re.match(r"\w+\(", text)] == []


def test_public_functions_and_classes_describe_their_arguments_and_results():
    missing = []
    for name, value in public():
        if not inspect.isclass(value):
            parts = [*inspect.signature(value).parameters]
            parts += ["Returns"] * (value.__annotations__["return"] is not None)
        elif issubclass(value, enum.Enum):
            parts = [*value.__members__]
        elif value.__name__ in RESULTS:
            parts = [x for x, found in members(value).items() if found is None]
        elif issubclass(value, tuple):
            parts = value._fields
        else:
            parts = [*inspect.signature(value.__init__).parameters][1:]
        entries = re.findall(r"^ +\**(\w+):", value.__doc__, re.M)
        missing += [f"{name}: {part}" for part in parts if part not in entries]
    assert missing == []


def examples():
    for name, value in public():
        if ">>>" in value.__doc__:
            yield pytest.param(value.__doc__, id=name)


@pytest.mark.slow
@pytest.mark.parametrize("docstring", [*examples()])
def test_the_examples_in_docstrings_give_their_results(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "pf": plefka, "__name__": "__main__"}
    test, report = doctest.DocTestParser().get_doctest(docstring, names, "", None, 0), []
    with jax.enable_x64(False):
        result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.failed == 0 < result.attempted, "".join(report)


def test_the_main_functions_have_examples():
    main = {"solve", "covariance", "infer", "sample", "fit", "train", "sweep", "Ising", "io.save"}
    assert main <= {case.id.removeprefix("plefka.") for case in examples()}


if __name__ == "__main__":
    if lost := broken(PINNED.read_text("utf-8").splitlines(), [*lines()]):
        sys.exit("\n".join(["These no longer hold:", *lost]))
    PINNED.write_text("".join(f"{line}\n" for line in lines()), "utf-8")
