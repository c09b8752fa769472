import contextlib
import io
import itertools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plefka as pf
from plefka._sweep import devices

KEY = jax.random.key(3)


def member(result, *index):
    return jax.tree.map(lambda x: x[index], result.values)


def check_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11)


@pytest.fixture
def programs(monkeypatch):
    """Each program that is traced."""
    made = []

    class Noted(devices.BlockProgram):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(devices, "BlockProgram", Noted)
    return made


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.permutations(["scale", "shift", "power"]),
    st.lists(st.integers(1, 3), min_size=3, max_size=3),
    st.integers(1, 7),
)
def test_any_grid_in_any_chunks_equals_a_plain_loop(order, lengths, chunk_size):
    def function(key, scale, shift, power):
        return {"x": scale * (jax.random.key_data(key) / 2**32) ** power + shift}

    values = {
        "scale": [0.5, 2, -1.0][: lengths[0]],
        "shift": np.arange(6.0).reshape(3, 2)[: lengths[1]],
        "power": [1, 2],
    }
    grid, seeds = {name: values[name] for name in order}, lengths[2]
    result = pf.sweep(function, grid, n_seeds=seeds, key=KEY, chunk_size=chunk_size)
    assert list(result.axes) == [*order, "seed"]
    assert result.diverged.shape == (*map(len, grid.values()), seeds)
    for *point, seed in np.ndindex(result.diverged.shape):
        parameters = {name: grid[name][i] for name, i in zip(order, point, strict=True)}
        expected = function(jax.random.fold_in(KEY, seed), **parameters)
        check_close(member(result, *point, seed), expected)


@pytest.mark.slow
@pytest.mark.optimised
def test_ten_thousand_xor_experiments_run_in_bounded_memory(programs):
    task = pf.papers.parity(2)

    def experiment(key):
        start, key = jax.random.split(key)
        model = task.random_model(start, 1.0, dtype=np.float32)
        options = {"n_inputs": task.n_inputs, "mask": task.mask, "steps": 60}
        errors = pf.train(model, task.data, optax.sgd(1.0), key=key, **options).errors
        return errors[0], errors[-1]

    with jax.enable_x64(False):
        result = pf.sweep(experiment, n_seeds=10_000, memory_gb=0.005)
    assert programs[-1].nbytes <= 5e6 < programs[-1].nbytes / programs[-1].width * 10_000
    first, last = result.values
    assert first.shape == (10_000,)
    assert not result.diverged.any()
    assert first.mean() == pytest.approx(0.5, abs=0.02)  # chance
    assert last.mean() < first.mean() / 2


@pytest.mark.slow
def test_a_chunk_is_sized_before_it_is_compiled(programs):
    def function(key):
        return jnp.linalg.norm(jnp.sort(jax.random.normal(key, (100_000,))))

    pf.sweep(function, n_seeds=64, chunk_size=64, memory_gb=0.01)
    compiled = [program for program in programs if "_code" in vars(program)]
    assert programs[0].width == 64
    assert [program.nbytes <= 1e7 for program in compiled] == [True]


def test_the_same_sweep_compiles_nothing_again_but_a_changed_function_does(compilations):
    setting = {"scale": 2.0, "table": np.arange(3.0), "call": np.negative}

    def function(key, x):
        return setting["scale"] * x + jax.jit(lambda: jnp.sum(setting["table"]))()

    def calls_back(key, x):
        return jax.pure_callback(setting["call"], x, x, vmap_method="sequential")

    def run(function):
        return pf.sweep(function, {"x": [1.0, 2.0]}).values[:, 0].tolist()

    assert (run(function), run(calls_back)) == ([5, 7], [-1, -2])
    with compilations() as again:
        assert run(function) == [5, 7]
    assert again == []
    setting["scale"] = 3.0
    assert run(function) == [6, 9]
    setting["table"] = np.ones(3) * 2
    assert run(function) == [9, 12]
    setting["call"] = np.square
    assert run(calls_back) == [1, 4]


def test_a_chunk_shrinks_around_memory_that_it_shares(programs):
    matrix = np.random.default_rng(0).normal(size=(300, 300))

    def function(key):
        return jnp.asarray(matrix) @ jax.random.normal(key, (300,))

    result = pf.sweep(function, n_seeds=100, key=KEY, memory_gb=8e-4)
    assert matrix.nbytes < programs[-1].nbytes <= 8e5
    assert programs[-1].width > 1
    # Two shrinks find the shared part. The compiler's report, which varies, may then ask for one.
    assert programs[2].estimate <= 8e5
    assert len(programs) == 3 + (programs[2].nbytes > 8e5)
    check_close(member(result, 99), function(jax.random.fold_in(KEY, 99)))
    with pytest.raises(ValueError, match=r"One experiment needs 0\.0007.* GB"):
        pf.sweep(function, memory_gb=1e-4)


@pytest.mark.slow
def test_the_library_works_inside_and_a_member_that_diverges_spoils_no_other():
    model = pf.sherrington_kirkpatrick(KEY, 3, scale=0.4, field_scale=0.3)

    def function(key, fields):
        def log_z(fields):
            solution = pf.solve(pf.Ising(model.couplings, fields), solver=pf.Damped())
            return solution.log_z, solution

        gradient, solution = jax.grad(log_z, has_aux=True)(fields)
        shifted = pf.Ising(model.couplings, fields)
        states = pf.sample(shifted, key, 64, schedule=pf.Schedule([1.0], 5))
        return gradient, pf.covariance(shifted, solution), pf.fit(states, "nmf").model

    fields = np.array([[0.1, 0.2, 0.3], [0.1, np.nan, 0.3], [-0.2, 0.0, 0.1]])
    result = pf.sweep(function, {"fields": fields}, n_seeds=2, key=KEY)
    assert result.diverged.tolist() == [[False] * 2, [True] * 2, [False] * 2]
    plain = jax.jit(function)
    for row, seed in itertools.product((0, 2), range(2)):
        check_close(member(result, row, seed), plain(jax.random.fold_in(KEY, seed), fields[row]))


@pytest.mark.parametrize(
    "function",
    [
        lambda key, x: [{"converged": x != 0, "x": x}],
        lambda key, x: {"x": 1 / x, "_private": jnp.nan},
        lambda key, x: jnp.stack([x, x / x]) * 1j,
    ],
)
def test_what_counts_as_diverged(function):
    result = pf.sweep(function, {"x": [-1.0, 0.0, 1.0]})
    assert result.diverged[:, 0].tolist() == [False, True, False]
    assert repr(result) == "<Sweep (x: 3, seed: 1), 1 of 3 diverged>"


@pytest.mark.slow
def test_solutions_of_several_free_energies_and_sizes_stay_whole():
    def function(key, approximation):
        free_energy, n, max_steps = approximation
        model = pf.sherrington_kirkpatrick(key, n, scale=0.4, field_scale=0.3)
        return pf.solve(model, free_energy, solver=pf.Damped(), max_steps=max_steps)

    choices = [(pf.TAP(), 3, 500), (pf.Weiss(), 4, 1)]
    result = pf.sweep(function, {"approximation": choices}, n_seeds=2, key=KEY)
    assert (result.values.log_z.dtype, result.values.means.dtype) == (float, object)
    assert result.diverged.tolist() == [[False, False], [True, True]]  # finite, but out of steps
    assert np.isfinite(result.values.log_z).all()
    check_close(
        member(result, 1, 1),
        jax.jit(function, static_argnums=1)(jax.random.fold_in(KEY, 1), choices[1]),
    )
    frame = result.to_pandas()
    assert [len(means) for means in frame["means"]] == [3, 3, 4, 4]
    assert "Weiss" in frame["approximation"][2]
    assert not any("_state" in column for column in frame)
    assert frame.status.tolist() == ["converged"] * 2 + ["out_of_steps"] * 2
    assert repr(result.values).startswith("<Solution: ")


@pytest.mark.slow
def test_padding_and_clamps_are_not_taken_for_divergence():
    model = pf.sherrington_kirkpatrick(KEY, 4, scale=0.4, field_scale=0.3)

    def function(key, temperature):
        clamped = pf.solve(model, clamp=(np.arange(4) == 0, 1), history=True, max_steps=50)
        return clamped, pf.minima(model, key=key, n_starts=4, temperature=temperature)

    result = pf.sweep(function, {"temperature": [1.0, -1.0]})
    assert result.diverged[:, 0].tolist() == [False, True]
    assert result.values[1].count[:, 0].tolist() == [1, 0]


def test_which_values_share_compiled_code(programs):
    models = [pf.Ising([[0, w], [w, 0]]) for w in (0.1, 0.2, 0.3)]

    def function(key, model, load):
        return jnp.ones(int(10 * load)).sum() * model.couplings[0, 1]

    grid = {"model": models, "load": [0.1, 0.4]}
    with pytest.raises(ValueError, match=r"static=\["):
        pf.sweep(function, grid)
    result = pf.sweep(function, grid, static=["load"])
    assert len(programs) == 2
    np.testing.assert_allclose(result.values[..., 0], np.outer([0.1, 0.2, 0.3], [1, 4]))
    assert result.to_pandas()["model"].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_table_names_statuses_and_keeps_other_codes():
    def function(key, code, size):
        own = {"status": code + 200}
        return {"status": code, "many": {"status": jnp.full(size, code)}, "own": own, "code": code}

    result = pf.sweep(function, {"size": [1, 2], "code": np.array([0, 5])})
    frame = result.to_pandas()
    assert frame.status.tolist() == ["converged", "outside_validity"] * 2
    assert frame["many.status"][3].tolist() == ["outside_validity"] * 2
    assert frame["own.status"].tolist() == [200, 205] * 2
    assert frame["result.code"].tolist() == result.values["status"].ravel().tolist() == [0, 5] * 2


@pytest.mark.parametrize("static", [[], ["x"]])
@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (jnp.array([0.6, 1 / 3, 1e-8, np.inf], jnp.float32), [0.6, 0.33333334, 1e-8, np.inf]),
        ([jnp.float32(0.6), jnp.float32(0.7)], [0.6, 0.7]),
        (np.array([0.6, 65504], np.float16), [0.6, 65500]),
        (jnp.array([0.6], jnp.bfloat16), [0.6]),
        (np.array([0.6 + 0.1j], np.complex64), [0.6 + 0.1j]),
        (np.array([0.1 + 0.2, np.float32(0.6)]), [0.30000000000000004, 0.6000000238418579]),
    ],
)
def test_labels_are_the_shortest_numbers_that_give_the_grids_own(values, labels, static):
    result = pf.sweep(lambda key, x: x, {"x": values}, static=static)
    assert result.to_pandas().x.tolist() == labels
    assert result.values[:, 0].tolist() == np.asarray(values).tolist()


def test_a_table_has_a_row_for_each_experiment():
    def function(key, x, kind):
        extra = {"double": 2 * x} if kind == "long" else {}
        return {"x": -x, "pair": jnp.stack([x, x]), "key": key, "text": kind, "extra": extra}

    frame = pf.sweep(function, {"x": [1.0, 2.0], "kind": ["short", "long"]}, n_seeds=3).to_pandas()
    assert list(frame) == [
        *("x", "kind", "seed", "extra.double", "key", "pair", "text", "result.x", "diverged")
    ]
    rows = itertools.product([1.0, 2.0], ["short", "long"], range(3))
    assert frame[["x", "kind", "seed"]].to_numpy().tolist() == list(map(list, rows))
    np.testing.assert_array_equal(frame["result.x"], -frame.x)
    np.testing.assert_array_equal(frame["extra.double"], 2 * frame.x.where(frame.kind == "long"))
    np.testing.assert_array_equal(np.stack(frame.pair)[:, 1], frame.x)
    assert frame.text.tolist() == frame.kind.tolist()
    key = jax.random.fold_in(jax.random.key(0), 2)
    np.testing.assert_array_equal(frame.key[5], jax.random.key_data(key))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": [1.0]}, "grid must map"),
        ({"grid": {"x": 1.0}}, "Pass a list"),
        ({"grid": {"x": "tap"}}, "Pass a list"),
        ({"grid": {"x": []}}, "at least one value"),
        ({"grid": {"x": {1.0, 2.0}}}, "no order"),
        ({"grid": {"x": jax.random.split(KEY)}}, "Pass n_seeds"),
        ({"grid": {"seed": [1]}}, "Pass n_seeds"),
        ({"grid": {"y": [1.0]}}, r"function\(key, y=...\)"),
        ({"static": ["y"]}, "static names"),
        ({"n_seeds": 0}, "seeds is 0"),
        ({"n_seeds": 10**12}, "the limit is 2,147,483,647"),
        ({"n_seeds": 10**9}, "GB of memory"),
        ({"n_seeds": 10**3, "function": lambda key, x: jnp.zeros(10**7)}, "Return less"),
        ({"function": lambda key, x: None}, "Return arrays"),
        ({"function": lambda key, x: {"a": {"b": x}, "a.b": x}}, "Rename"),
        ({"key": 0}, "one random key"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"memory_gb": -1}, "must be positive"),
        ({"folder": __file__}, "is a file"),
    ],
)
def test_bad_input_is_refused(options, message, monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "1")
    with pytest.raises(ValueError, match=message):
        pf.sweep(**{"function": lambda key, x: x, "grid": {"x": [1.0]}} | options)


def test_a_sweep_cannot_itself_be_traced():
    for run in (lambda y: pf.sweep(lambda key: y), lambda y: pf.sweep(max, {"x": y[None]})):
        with pytest.raises(ValueError, match="outside jit"):
            jax.jit(run)(1.0)


def test_progress_goes_to_a_terminal_or_a_notebook_and_to_a_log_only_if_asked(monkeypatch):
    def shown(terminal, **options):
        stream = io.StringIO()
        stream.isatty = lambda: terminal
        with contextlib.redirect_stderr(stream):
            pf.sweep(lambda key: 1.0, n_seeds=4, chunk_size=2, **options)
        return stream.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    assert shown(False) == shown(True, progress=False) == ""
    assert shown(False, progress=True).endswith("\n4 of 4 experiments\n")
    assert "\r" + "#" * 30 in shown(True).replace("█", "#")
    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    with contextlib.redirect_stdout(io.StringIO()) as cell:
        assert shown(False) == ""
    assert "4 of 4 experiments\r" in cell.getvalue()


def test_a_clamp_in_a_model_is_no_divergence():
    result = pf.sweep(lambda key, h: pf.Ising(np.zeros((1, 1)), h[None]), {"h": [np.inf, np.nan]})
    assert result.diverged.tolist() == [[False], [True]]
