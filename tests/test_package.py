import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import plefka

SOURCE = Path(plefka.__file__).parent
# From the bottom up. A module may import from its own room and from those below it.
ROOMS = """
_support
_fixed_point _data units operators _models _exact _free_energy _sample _solve _landscape _infer
_kinetic _train _fit _dca io _sweep papers plot sklearn _cli __init__
"""
LEVEL = {room: level for level, room in enumerate(ROOMS.split())}
CONFINED = {"pandas", "h5py", "openpyxl", "matplotlib", "safetensors", "Bio", "chardet"}


def imports():
    """Each importing file as a path within the package, and the module that it imports."""
    for path in SOURCE.rglob("*.py"):
        parts = path.relative_to(SOURCE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((parts, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = ("plefka", *parts[: -node.level]) if node.level else ()
                module = (*base, *filter(None, (node.module or "").split(".")))
                yield from ((parts, (*module, alias.name)) for alias in node.names)


def test_imports_go_downward():
    internal = [(file, module) for file, module in imports() if module[0] == "plefka"]
    assert len(internal) > 100
    assert [(file, m) for file, m in internal if LEVEL[m[1]] > LEVEL[file[0]]] == []


def trees():
    """Each module's room, and its syntax tree."""
    for path in SOURCE.rglob("*.py"):
        yield path.relative_to(SOURCE).parts[0], ast.parse(path.read_text(encoding="utf-8"))


def test_no_class_has_more_than_two_generations_of_our_classes_above_it():
    def depth(kind):
        ours = [base for base in kind.__bases__ if base.__module__.startswith("plefka.")]
        return 1 + max(map(depth, ours), default=0)

    modules = [
        importlib.import_module(x.name) for x in pkgutil.walk_packages([str(SOURCE)], "plefka.")
    ]
    kinds = {x for module in modules for x in vars(module).values() if inspect.isclass(x)}
    assert len(kinds) > 100
    assert sorted(kind.__name__ for kind in kinds if depth(kind) > 3) == []


@pytest.mark.parametrize("n", [10, 100])
def test_a_traced_solve_enters_few_files(n):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(SOURCE)):
            files.add(frame.f_code.co_filename)

    files, model = set(), plefka.Ising(np.zeros((n, n)))
    jax.clear_caches()
    sys.setprofile(note)
    try:
        jax.eval_shape(plefka.solve, model)
    finally:
        sys.setprofile(None)
    assert 10 < len(files) <= 24, sorted(files)


def test_nothing_chooses_by_family_but_the_models_and_their_files():
    families = {
        name
        for name, kind in vars(plefka).items()
        if inspect.isclass(kind) and issubclass(kind, plefka.AbstractModel)
    } - {"AbstractModel"}
    choosers = {
        room
        for room, tree in trees()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and "instance" in getattr(call.func, "id", "")
        if families & {getattr(node, "id", "") for node in ast.walk(call.args[1])}
    }
    assert choosers <= {"_models", "io"}


def test_table_and_plotting_libraries_stay_in_their_rooms():
    assert {file[0] for file, module in imports() if module[0] in CONFINED} == {"io", "plot"}


def test_modules_ask_for_the_kind_of_device_where_a_test_can_replace_the_answer():
    """A module that imported `is_accelerator` by name would not see a patch of `device`."""
    assert [file for file, module in imports() if module[-1] == "is_accelerator"] == []


def test_no_docstring_opens_by_pointing_at_other_text():
    kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
    nodes = [node for _, tree in trees() for node in ast.walk(tree) if isinstance(node, kinds)]
    texts = [*filter(None, map(ast.get_docstring, nodes))]
    assert len(texts) > 1000
    assert [text for text in texts if re.match(r"(The same|Those|That)\b", text)] == []


def test_the_version_is_the_same_everywhere():
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["version"] == plefka.__version__
    assert f"\nversion: {plefka.__version__}\n" in (root / "CITATION.cff").read_text("utf-8")
    assert f"\n## {plefka.__version__}\n" in (root / "CHANGELOG.md").read_text("utf-8")


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = f"""
import sys, jax, equinox
before = dict(jax.config.values)
import plefka
assert before == dict(jax.config.values)
print(sorted({CONFINED | {"sklearn", "typer", "rich", "networkx"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr


def test_the_package_is_marked_as_typed():
    assert (SOURCE / "py.typed").exists()
