import ast
import subprocess
import sys
from pathlib import Path

import plefka

SOURCE = Path(plefka.__file__).parent
# From the bottom up. A module may import from its own room and from those below it.
ROOMS = """
_support
_fixed_point _elimination _data units operators _models _free_energy _sample _solve _infer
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


def test_no_room_uses_the_private_members_of_another():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    owned = {room: {"_replace", "_asdict", "_make", "_fields"} for room, _ in trees()}  # of tuples
    for room, tree in trees():
        for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            owned[room] |= {x.name for x in kind.body if isinstance(x, ast.FunctionDef)}
            stored = (x for x in ast.walk(kind) if isinstance(getattr(x, "ctx", 0), ast.Store))
            owned[room] |= {getattr(x, "id", None) or getattr(x, "attr", "") for x in stored}
    reached = [
        (room, node.attr)
        for room, tree in trees()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and is_private(node.attr)
    ]
    assert len(reached) > 100
    assert [(room, name) for room, name in reached if name not in owned[room]] == []
    names = [(file, m) for file, m in imports() if m[0] == "plefka" and m[1] != file[0]]
    modules = {path.stem for path in SOURCE.rglob("*")}
    assert [x for x in names if is_private(x[1][-1]) and x[1][-1] not in modules] == []


def test_nothing_chooses_by_family_but_the_models_and_their_files():
    families = {kind.__name__ for kind in plefka.AbstractModel.__subclasses__()}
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
