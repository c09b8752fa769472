"""The three long examples in the manual's page on models, against known answers."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close
from parts import BlumeCapel, Ring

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
