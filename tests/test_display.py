import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from oracles import Enumerated, close, random_family, random_model, stack

import plefka as pf

PAIR = pf.Ising([[0, 0.5], [0.5, 0]], [0.25, -1.0])
DATA = Enumerated(random_model(0, 3)).draw(0, 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: PAIR, "<Ising: 2 spins, float64; couplings 0 to 0.5, fields -1 to 0.25>"),
        (lambda: stack([PAIR] * 3), "<Ising: batch of 3, 2 spins, "),
        (lambda: pf.lattice((40, 40)), "1,600 spins, 3,200 edges, float64; couplings 1, fields 0>"),
        (lambda: random_family("rbm", 0, 1), "<RBM: 4 visible and 3 hidden units"),
        (lambda: random_family("potts", 0, 1), "<Potts: 5 units of 3 states"),
        (lambda: random_family("triplets", 0, 1), "<TripletIsing: 6 spins, 5 triplets of "),
        (
            lambda: pf.solve(PAIR, pf.Exact()),
            f"Exact, converged; log Z {Enumerated(PAIR).log_z:.6g}",
        ),
        (
            lambda: jax.vmap(lambda t: pf.solve(PAIR, temperature=t))(np.array([1.0, 2, -1])),
            "<Solution: TAP, batch of 3, 2 converged, 1 invalid input; log Z 1.",
        ),
        (lambda: pf.fit(DATA, "nmf", pseudocount=0.1), "nmf, pseudocount 0.1, 200 rows, converged"),
        (
            lambda: pf.train(PAIR, DATA[:, :2], optax.sgd(0.1), key=jax.random.key(0), steps=2),
            "<Training: 2 steps, last errors ",
        ),
    ],
)
def test_objects_print_as_short_summaries(make, text):
    printed = repr(make())
    assert text in printed
    assert len(printed) < 200


def test_traced_and_partial_trees_print_as_their_fields():
    printed = [repr(eqx.tree_at(lambda model: model.offset, PAIR, replace_fn=lambda _: None))]
    jax.eval_shape(lambda model: printed.append(repr(model)), PAIR)
    assert all(text.startswith("Ising(") and "f64[2,2]" in text for text in printed)


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rbm", "potts"])
def test_couplings_are_drawn_on_the_given_axes(ax, family):
    model = random_family(family, 0, 1.0)
    assert pf.plot.couplings(model, ax=ax) is ax
    matrix = model.to_dense().couplings
    if family == "potts":
        centring = np.eye(3) - 1 / 3
        matrix = np.linalg.norm(
            np.einsum("ab,ibjc,cd->ijad", centring, matrix, centring), axis=(2, 3)
        )
    close(np.asarray(ax.images[0].get_array()), matrix, 1e-12)


def test_the_current_axes_are_the_default():
    ax = pf.plot.network(PAIR)
    assert ax is plt.gca()
    assert len(ax.collections[0].get_segments()) == 1
    plt.close("all")


def test_features_are_tiled_in_reading_order(ax):
    weights = np.arange(18.0).reshape(6, 3)
    image = pf.plot.features(pf.RBM(weights), (2, 3), ax=ax).images[0].get_array()
    close(np.asarray(image[3:, :3]), weights[:, 2].reshape(2, 3), 0)
    assert image.count() == 18


def test_contacts_mark_the_best_distant_pairs(ax):
    scores = np.eye(7, k=1) + 0.5 * np.eye(7, k=6)
    pf.plot.contacts(scores + scores.T, positions=range(11, 18), ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[11, 17], [11, 16], [12, 17]]


def test_moments_hold_the_model_against_the_data(ax):
    report = pf.assess(pf.fit(DATA, "nmf"), DATA)
    points = np.asarray(pf.plot.moments(report, kind="means", ax=ax).collections[0].get_offsets())
    close(points, np.c_[DATA.mean(axis=0), report.model_means], 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.plot.features(pf.RBM(np.ones((6, 2))), (2, 2)), "whose product is 6"),
        (lambda: pf.plot.contacts(np.ones((2, 3))), "square matrix"),
        (lambda: pf.plot.moments(PAIR), "plefka.assess"),
        (lambda: pf.plot.couplings(np.eye(2)), "plefka.Ising"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
