import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import close, random_model, states

import plefka as pf

PAIR = np.array([[0, 0.5], [0.5, 0]])


@given(st.integers(0, 10**6), st.floats(0, 5), st.floats(-3, 3))
def test_binary_coding_keeps_the_weight_of_every_state(seed, scale, offset):
    drawn = random_model(seed, 4, scale, scale)
    j, b, x = np.asarray(drawn.couplings), np.asarray(drawn.fields), (states(4) + 1) / 2
    model = pf.Ising.from_binary(j, b, offset)
    close(model.log_weight(states(4)), np.sum(x @ j * x, axis=1) / 2 + x @ b + offset, 1e-12)
    close(model.to_binary(), (j, b, offset), 1e-12)


def test_binary_coding_keeps_infinite_fields():
    j = np.asarray(random_model(0, 3, 2).couplings)
    model = pf.Ising.from_binary(j, [np.inf, -np.inf, 0.3])
    close(model.log_weight([[1, -1, -1], [1, -1, 1]]), np.array([0, j[0, 2] + 0.3]), 1e-14)
    assert model.log_weight([-1, -1, 1]) == -np.inf
    close(model.to_binary()[2], 0, 1e-14)


def test_apply_raises_the_couplings_elementwise():
    model, x = random_model(0, 5), np.arange(5.0)
    close(model.apply(x, power=3), np.asarray(model.couplings) ** 3 @ x, 1e-15)


def test_sk_couplings_have_the_stated_mean_and_variance():
    n = 400
    model = pf.sherrington_kirkpatrick(jax.random.key(0), n, scale=1.5, mean=2, field_scale=0.3)
    pairs = np.asarray(model.couplings)[np.triu_indices(n, 1)]
    assert abs(pairs.mean() - 2 / (n - 1)) < 4 * pairs.std() / pairs.size**0.5
    assert pairs.std() == pytest.approx(1.5 / (n - 1) ** 0.5, rel=0.01)
    assert model.fields.std() == pytest.approx(0.3, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1], [2, 0]],), r"not symmetric.*\(W \+ W.T\) / 2"),
        ((np.zeros((2, 3)),), "square.*one row and one column"),
        ((np.zeros((4, 2, 2)),), "square.*vmap"),
        (([[0, np.nan], [np.nan, 0]],), r"\[0, 1\] is NaN.*Use 0"),
        (([[0, np.inf], [np.inf, 0]],), "infinite.*Use 0"),
        ((np.eye(2),), "non-zero diagonal.*Set the diagonal to zero"),
        ((PAIR, np.zeros(3)), "fields has shape.*one field for each spin"),
        ((PAIR, [0, np.nan]), r"fields\[1\] is NaN.*Use 0"),
        ((PAIR, None, np.nan), "offset is nan.*finite"),
        (([[0, 1], [1]],), "rectangular.*same length"),
        ((PAIR * 1j,), "complex.*real numbers"),
    ],
)
def test_bad_parameters_are_refused_with_cause_and_remedy(arguments, message):
    with pytest.raises(ValueError, match=message):
        pf.Ising(*arguments)


def test_asymmetry_from_rounding_is_accepted_and_removed():
    model = pf.Ising(PAIR + np.array([[0, 1e-15], [0, 0]]))
    assert model.couplings[0, 1] == model.couplings[1, 0]


def test_a_model_owns_its_parameters():
    couplings = PAIR.copy()
    model = pf.Ising(couplings)
    couplings[0, 1] = 9
    assert model.couplings[0, 1] == 0.5


def test_a_gradient_step_keeps_a_model_valid():
    model = random_model(0, 5)
    gradient = eqx.filter_grad(lambda m: jnp.sum(pf.solve(m, pf.Weiss()).means[:2]))(model)
    stepped = optax.apply_updates(model, gradient)
    assert np.abs(gradient.couplings).max() > 0.01
    np.testing.assert_array_equal(stepped.couplings, stepped.couplings.T)
    np.testing.assert_array_equal(np.diagonal(stepped.couplings), 0)
