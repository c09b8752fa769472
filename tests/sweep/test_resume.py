import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import plefka as pf
from plefka._support.trees import named_leaves
from plefka._sweep import checkpoint

GRID = {"x": [1.0, 2.0], "kind": ["a"], "optimizer": [optax.scale(2.0)]}


def make(weights=(1.0, 2.0), activation=jnp.tanh, name="y"):
    weights = np.array(weights)

    @jax.jit
    def helper(x):
        return jax.lax.fori_loop(0, 2, lambda _, y: activation(y * weights), x * jnp.ones(2))

    def function(key, x, kind, optimizer):
        y = optimizer.update(helper(x + jax.random.normal(key)), ())[0]
        return {name: y, "complex": y * 1j, "short": y.astype(jnp.bfloat16), "empty": y[:0]}

    return function


def run(folder, function=None, **changes):
    options = {"grid": GRID, "n_seeds": 3, "folder": folder, "chunk_size": 2} | changes
    return pf.sweep(function or make(), **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run(folder).values


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def check_same(result, values):
    for name, array in values.items():
        np.testing.assert_array_equal(result.values[name], array, strict=True)


def test_a_finished_sweep_is_read_back_without_running(finished, folder):
    (folder / "notes.txt").write_text("left alone")
    jax.clear_caches()
    before, result = contents(folder), run(folder, chunk_size=5, key=jax.random.PRNGKey(0))
    check_same(result, finished[1])
    assert (result.seconds, contents(folder)) == (0, before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_seeds": 4}, "seeds 3, not 4"),
        ({"key": jax.random.key(1)}, r"key \[0, 0\], not \[0, 1\]"),
        ({"grid": GRID | {"x": [1.0, 3.0]}}, "with grid"),
        ({"grid": GRID | {"kind": ["b"]}}, "with grid"),
        ({"grid": dict(reversed(GRID.items()))}, "with grid"),
        ({"grid": GRID | {"x": [1.0, 2.0 + 1e-12]}}, "takes from the grid"),
        ({"grid": GRID | {"optimizer": [optax.scale(3.0)]}}, "takes from the grid"),
        ({"function": make(weights=(1.0, 2.5))}, "closes over"),
        ({"function": make(activation=jnp.sin)}, "another function"),
        ({"function": make(name="z")}, r"result\.y was float64\[2\], and is now absent"),
    ],
)
def test_other_settings_are_refused_and_change_no_file(folder, changes, message):
    min(folder.iterdir()).write_bytes(b"damaged")
    before = contents(folder)
    with pytest.raises(ValueError, match=f"{message}.*use another folder"):
        run(folder, **changes)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:40], lambda x: x[:-3], lambda x: x[:-1] + bytes([x[-1] ^ 1])],
)
def test_a_damaged_chunk_is_set_aside_and_run_again(finished, folder, damage):
    path = sorted(folder.iterdir())[-1]
    before, broken = contents(folder), damage(path.read_bytes())
    path.write_bytes(broken)
    with pytest.warns(UserWarning, match=f"{path.name}: The file is .*damaged") as caught:
        check_same(run(folder), finished[1])
    assert caught[0].filename == __file__
    assert contents(folder).keys() == {*before, path.with_suffix(".damaged").name}
    assert path.with_suffix(".damaged").read_bytes() == broken


def test_a_newer_format_is_refused_rather_than_taken_for_damage(folder):
    path = min(folder.iterdir())
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(ValueError, match="Upgrade plefka"):
        run(folder)
    assert path.exists()


def test_an_upgrade_may_change_the_trace_and_the_fields_of_plefkas_classes(tmp_path, monkeypatch):
    def release(**fields):
        members = {"__module__": "plefka._solve", "__annotations__": dict.fromkeys(fields, float)}
        return lambda key, x: type("Result", (eqx.Module,), members)(**fields)

    pf.sweep(release(kept=1.0, _old=2.0), {"x": [0.3]}, folder=tmp_path)
    monkeypatch.setattr(checkpoint, "_source_digest", lambda: "a later release")
    with pytest.warns(UserWarning, match=r"could not be checked.*lack result\._new"):
        result = pf.sweep(release(kept=5.0, _new=3.0), {"x": [0.1 + 0.2]}, folder=tmp_path)
    np.testing.assert_array_equal([result.values.kept, result.values._new], [[[1]], [[np.nan]]])
    with pytest.raises(ValueError, match="other results"):
        pf.sweep(lambda key, x: {"kept": 1.0, "new": 3.0}, {"x": [0.3]}, folder=tmp_path)


@pytest.mark.filterwarnings("ignore:.*could not be checked against the function\\.$")
def test_a_folder_of_format_version_1_always_resumes(tmp_path):
    """Never rewrite the fixture. It holds experiments 0, 1, 4 and 5 of this sweep."""

    def function(key, x, kind):
        model = pf.Ising(jnp.array([[0, x], [x, 0]]))
        return {"mark": jnp.int32(1), "parts": (model, jnp.log(x) * len(kind))}

    folder = shutil.copytree(Path(__file__).with_name("format-v1"), tmp_path / "copy")
    options = {"n_seeds": 2, "key": jax.random.key(7), "folder": folder, "chunk_size": 8}
    before = contents(folder)
    result = pf.sweep(function, {"x": [0.0, 2.0], "kind": ["a", "bb"]}, **options)
    assert before.items() < contents(folder).items()
    assert len(contents(folder)) == 2
    np.testing.assert_array_equal(result.values["mark"], 1)
    assert result.diverged[:, :, 0].tolist() == [[True, True], [False, False]]
    model, logarithm = result.values["parts"]
    np.testing.assert_array_equal(model.couplings[1, ..., 0, 1], 2)
    np.testing.assert_allclose(logarithm[1, :, 0], np.log([2, 4]))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (lambda: pf.Ising(np.zeros((2, 2))), "couplings"),
        (lambda: pf.Potts(np.zeros((2, 3, 2, 3))), "couplings"),
        (lambda: pf.SparseIsing([[0, 1]], 0.5), "edges couplings"),
        (lambda: pf.TripletIsing([[0, 1, 2]], 0.5), "triplets strengths couplings"),
        (lambda: pf.FactorGraph([2, 2], [((0, 1), np.eye(2))]), "tables"),
    ],
)
def test_the_arrays_of_a_family_are_saved_under_the_names_of_version_1(model, names):
    found = [name for name, _ in named_leaves(model(), "result")]
    assert found == [f"result.{name}" for name in [*names.split(), "fields", "offset"]]
