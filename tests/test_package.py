import ast
import subprocess
import sys
from pathlib import Path

import plefka

SOURCE = Path(plefka.__file__).parent
# From the bottom up. A module may import from its own room and from those below it.
ROOMS = """
_support
_batching _fixed_point _data units operators _models _free_energy _sample _solve _train _fit _dca
io _sweep papers plot sklearn _cli __init__
"""
LEVEL = {room: level for level, room in enumerate(ROOMS.split())}
CONFINED = {"pandas", "h5py", "openpyxl", "matplotlib", "safetensors", "Bio"}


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


def test_table_and_plotting_libraries_stay_in_their_rooms():
    assert {file[0] for file, module in imports() if module[0] in CONFINED} == {"io", "plot"}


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
