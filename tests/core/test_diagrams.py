import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser
from oracles import Enumerated, close, random_model, taylor_terms

import plefka as pf
from plefka._free_energy.contraction import multiplications

MODEL, MEANS = random_model(1, 5, 1), np.linspace(-0.6, 0.7, 5)


def term(order, m):
    return pf.Plefka(order).terms(MODEL, m)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("order", range(1, 10))
def test_the_listed_diagrams_sum_to_the_taylor_coefficient(order):
    w, total = np.asarray(MODEL.couplings), 0
    for diagram in pf.Plefka(order).diagrams():
        factors = [(w**power, [a, b]) for a, b, power in diagram.edges]
        factors += [(np.polyval(c[::-1], MEANS), [a]) for a, c in enumerate(diagram.vertices)]
        total += diagram.weight * np.einsum(*itertools.chain(*factors), [], optimize=True)
    close(total, taylor_terms(w, MEANS)[order], 1e-14 / 0.15**order)


def test_terms_are_the_taylor_coefficients_and_the_last_two_estimate_the_error():
    expected = taylor_terms(np.asarray(MODEL.couplings), MEANS)
    close(jax.jit(pf.Plefka(7).terms)(MODEL, MEANS), expected[1:8], 1e-9)
    close(pf.Plefka(4).error_estimate(MODEL, MEANS), np.abs(expected[3:5]).sum(), 1e-10)
    close(term(4, MEANS), expected[4], 1e-11)


def test_the_loop_over_a_tetrahedron_has_the_right_gradient():
    direction = np.cos(np.arange(5.0))
    up, down = (
        taylor_terms(np.asarray(MODEL.couplings), MEANS + x * direction) for x in (1e-4, -1e-4)
    )
    gradient = jax.jit(jax.grad(term, 1), static_argnums=0)(6, MEANS)
    close(gradient @ direction, (up - down)[6] / 2e-4, 1e-6)


@pytest.mark.slow
def test_order_5_is_solved_and_beats_order_3():
    model = random_model(0, 8, 0.2)
    errors = [abs(pf.solve(model, pf.Plefka(k)).means - Enumerated(model).means) for k in (3, 5)]
    assert errors[1].max() < errors[0].max() / 10


def test_through_order_5_g_and_its_gradient_grow_as_n_cubed():
    def cost(n):
        model = pf.Ising(np.zeros((n, n)))
        lowered = jax.jit(jax.value_and_grad(pf.Plefka(5), (0, 1))).lower(model, np.zeros(n))
        assert "while" not in lowered.as_text()  # whose body would be counted once
        return lowered.cost_analysis()["flops"]

    assert 7 < cost(400) / cost(200) <= 8


def test_orders_3_and_4_share_one_matrix_product():
    assert multiplications(3, 10) == multiplications(4, 10) == 10**3


def test_weights_are_exact_and_formulas_are_latex():
    assert [d.weight for d in pf.Plefka(3).diagrams()] == [Fraction(-1, 3), Fraction(-1, 6)]
    assert r"- \frac{1}{4} \sum_{ij} W_{ij}^{2} v_i v_j" in pf.TAP().latex()
    assert r"W_{ij}^{4} v_i (1-3m_i^{2}) v_j (1-3m_j^{2})" in pf.Plefka(4).latex()
    for diagram in pf.Plefka(5).diagrams():
        assert MathTextParser("path").parse(f"${diagram.latex()}$").width > 0


def test_a_cost_past_the_limit_is_refused_with_the_estimate():
    with pytest.raises(ValueError, match=r"about 1.1e\+12 multiplications.*limit is 1e\+12"):
        pf.solve(pf.Ising(np.zeros((1030, 1030))), pf.Plefka(6))
