import jax
import numpy as np
import optax
import pytest
from oracles import Enumerated, close

import plefka as pf

KEY = jax.random.key(0)
MODEL = pf.sherrington_kirkpatrick(KEY, 3, scale=0.3, field_scale=0.1)
DATA = np.array([[1, 1, -1], [-1, -1, 1], [1, 1, 1], [-1, -1, -1], [1, -1, 1.0]])
EXACT = pf.FreeEnergyGradient(pf.Exact())


def trained(optimizer, steps=20, model=MODEL):
    return pf.train(model, DATA, optimizer, key=KEY, steps=steps, estimator=EXACT).model


def likelihood(model):
    return Enumerated(model).score(DATA)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.noisy_sgd(0.1, key=0),
        optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(0.5)),
        optax.sm3(0.1),
    ],
)
def test_any_optimizer_learns_and_keeps_the_couplings_symmetric(optimizer):
    model = trained(optimizer)
    assert np.array_equal(model.couplings, model.couplings.T)
    assert not np.diagonal(model.couplings).any()
    assert likelihood(model) > likelihood(MODEL)


@pytest.mark.slow
def test_gradients_accumulate_over_several_steps():
    summed = trained(optax.MultiSteps(optax.sgd(0.1), 4))  # optax sums in float32
    close(summed, trained(optax.sgd(0.1), 5), np.finfo(np.float32).eps)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.polyak_sgd()])
def test_an_optimizer_that_needs_values_is_refused(optimizer):
    with pytest.raises(ValueError, match="needs more than gradients"):
        trained(optimizer)


@pytest.mark.parametrize("error", [TypeError, AttributeError])
def test_a_fault_within_an_optimizer_keeps_its_own_error(error):
    def update(*_):
        raise error("a typo in my schedule")

    with pytest.raises(error, match="a typo in my schedule"):
        trained(optax.GradientTransformation(optax.identity().init, update))
