"""The manual's page on parts: its three uses against known answers, and its table."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import close
from parts import BlumeCapel, Ring, example, ring_matrix, some_clamp

import plefka as pf

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def page():
    names = {"__name__": "__main__"}
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    return names


def test_the_phase_diagram_has_its_critical_line_and_its_band(page):
    field, t, cooled, heated = (
        np.float64(page[x]) for x in ("crystal_fields", "temperatures", "cooled", "heated")
    )
    excess = 2 / (2 + np.exp(field / t)) / t - 1  # the disordered state is stable below zero
    clear = np.abs(excess) > 2e-3
    assert np.array_equal((cooled > 0.01)[clear], (excess > 0)[clear])
    assert np.all(heated >= cooled - 0.02)
    assert 0.3 <= page["tricritical"] < 1 / 3  # the band is narrower than the grid near its tip


def test_the_tricritical_point_is_where_landaus_terms_vanish():
    def slope(m, x):  # of G a unit, for a uniform m
        model = pf.Model(BlumeCapel(x[0] / x[1]), Ring(0.5 / x[1]), np.zeros(3))
        return jax.grad(lambda m: pf.Weiss()(model, jnp.full(3, m)) / 3)(m)

    @jax.jit
    def newton(x):
        m = np.array([2e-3, 4e-3])
        terms = jax.vmap(slope, (0, None))
        return x - jnp.linalg.solve(jax.jacfwd(terms, 1)(m, x), terms(m, x))

    x = np.array([0.45, 0.35])
    for _ in range(8):
        x = newton(x)
    close(x, np.array([2 * np.log(2) / 3, 1 / 3]), 1e-4)


def test_the_potts_layer_learns_to_smooth(page):
    close(np.mean(page["pixels"].argmax(axis=1) == page["labels"]), 0.79, 0.005)
    assert page["accuracy"] > 0.9
    kernel = np.asarray(page["net"].smoothing.kernel)
    assert kernel[1, 1] == 0 < kernel[0, 1]
    close(kernel, np.flip(kernel), 0)


def test_the_gaussian_bernoulli_machine_generates_its_data(page):
    entropy = 2 * np.log(2) + 3 * np.log(2 * np.pi * np.e * 0.25)  # the four modes are far apart
    assert abs(page["score"] + entropy) < 0.15
    drawn = np.asarray(pf.sample(page["machine"], KEY, 5000))[:, :6]
    close(np.cov(drawn.T), np.cov(page["data"].T), 0.3)


def solved(free_energy):
    return lambda model, *_: pf.solve(model, free_energy).log_z


def weiss(model):
    return pf.solve(model, pf.Weiss())


CALLS = {
    "Weiss": solved(pf.Weiss()),
    "TAP": solved(pf.TAP()),
    "Plefka": solved(pf.Plefka(3)),
    "AdaptiveTAP": solved(pf.AdaptiveTAP()),
    "Bethe": solved(pf.Bethe()),
    "Kikuchi": solved(pf.Kikuchi()),
    "Exact": solved(pf.Exact()),
    "covariance": lambda x, *_: pf.covariance(x, weiss(x)),
    "response": lambda x, *_: pf.response(x, weiss(x), x.fields),
    "stability": lambda x, *_: pf.stability(x, weiss(x)).eigenvalue,
    "minima": lambda x, *_: pf.minima(x, n_starts=1)[0].log_z,
    "thermodynamics": lambda x, *_: pf.thermodynamics(x, [1.5], pf.Weiss()).heat_capacity,
    "log_marginals": lambda x, *_: weiss(x).log_marginals,
    "ground_state": lambda x, *_: pf.ground_state(x, weiss(x)),
    "clamp": lambda x, clamp, _: pf.solve(x, pf.Weiss(), clamp=clamp).log_z,
    "log_weight": lambda x, clamp, _: x.log_weight(clamp[1]),
    "train": lambda x, clamp, _: jax.tree.leaves(
        pf.train(x, clamp[1][None, : 4 - 2 * len(x.fields.shape[1:])], SGD, key=KEY, steps=1).model
    )[-2],
    "sample": lambda x, *_: pf.sample(x, KEY, 2),
    "annealed_importance_sampling": lambda x, *_: (
        pf.annealed_importance_sampling(x, KEY, steps=2).log_z
    ),
    "save": lambda x, _, path: pf.io.save(path, x) or pf.io.load(path).fields,
}
SGD = optax.sgd(0.01)
OPERATORS = [
    pf.operators.Dense(0.1 * ring_matrix(4)),
    pf.operators.Sparse([[0, 1], [2, 1]], 0.1, 4),
    pf.operators.Layered([np.full((1, 2), 0.1), np.full((2, 1), 0.1)]),
    pf.operators.LowRank(np.full((1, 4), 0.3)),
    pf.operators.Convolution([0.1, 0, 0.1], 4),
]


def cells():
    table = PAGE.split("## What works with what")[1].split("\n\n")[2].replace("`", "")
    head, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    for row, (methods, *answers) in enumerate(rows):
        for column, (units, answer) in enumerate(zip(head[1:], answers, strict=True)):
            units = "BlumeCapel" if " " in units else units
            operator = OPERATORS[(column + row) % len(OPERATORS)]
            yield pytest.param(methods, units, operator, answer, id=f"{units}: {methods}")


@pytest.mark.parametrize(("methods", "units", "operator", "answer"), [*cells()])
def test_the_table_is_true(methods, units, operator, answer, tmp_path):
    arguments = (example(units, None, operator)[0], some_clamp(units), tmp_path / "model")
    for method in methods.split(", "):
        if answer == "yes":
            assert np.isfinite(CALLS[method](*arguments)).all()
        else:
            with pytest.raises(ValueError, match=answer):
                CALLS[method](*arguments)


def test_the_table_has_every_method():
    assert {name for cell in cells() for name in cell.values[0].split(", ")} == set(CALLS)
