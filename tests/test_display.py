import dataclasses
import inspect
import re
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from oracles import Enumerated, close, random_family, random_model, stack

import plefka as pf
from plefka._free_energy.names import name_of

PAIR = pf.Ising([[0, 0.5], [0.5, 0]], [0.25, -1.0])
DATA = Enumerated(random_model(0, 3)).draw(0, 200)
SGD = optax.sgd(0.1)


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
        (
            lambda: pf.fit(DATA, "nmf", pseudocount=0.1),
            "naive mean field, pseudocount 0.1, 200 rows, converged",
        ),
        (
            lambda: pf.train(PAIR, DATA[:, :2], SGD, key=jax.random.key(0), steps=2),
            "<Training: 2 steps, last errors ",
        ),
    ],
)
def test_objects_print_as_short_summaries(make, text):
    printed = repr(make())
    assert text in printed
    assert len(printed) < 200


class Echo(pf.AbstractFreeEnergy):
    strength: float

    def interaction(self, model, m):
        v = model.variances(m)
        return -m @ model.apply(m) / 2 - self.strength * v @ model.apply(v, power=2) / 4


class Three(pf.units.AbstractUnits):
    price: float
    even: Callable

    def log_partition(self, field, beta):
        return jnp.log1p(2 * jnp.exp(-beta * self.price) * self.even(field))


def test_python_numbers_and_functions_in_a_users_parts_do_not_hide_the_summary():
    found = pf.solve(PAIR, Echo(1.0))
    assert repr(found).startswith(f"<Solution: Echo, converged; log Z {found.log_z:.6g}, means ")
    model = pf.Model(Three(0.5, jnp.cosh), pf.operators.Dense(PAIR.couplings), PAIR.fields)
    assert re.fullmatch(r"<Model: .*fields -1 to 0.25>", repr(model))


KEY, CHAIN = jax.random.key(0), pf.KineticIsing([[0, 0.3], [0.1, 0]], [0.2, 0.0])
RESULTS = {
    "Evolution": lambda: pf.evolve(CHAIN, np.zeros(2), 3),
    "Fit": lambda: pf.fit(DATA, "nmf"),
    "History": lambda: pf.solve(PAIR, history=True, max_steps=50).history,
    "Minima": lambda: pf.minima(PAIR, n_starts=2),
    "Mixture": lambda: pf.mixture(PAIR, pf.solve(PAIR)),
    "Moments": lambda: pf.Moments(DATA.mean(axis=0), np.cov(DATA.T), 200),
    "SampledLogZ": lambda: pf.annealed_importance_sampling(PAIR, KEY, steps=4),
    "Solution": lambda: pf.solve(PAIR),
    "Stability": lambda: pf.stability(PAIR, pf.solve(PAIR)),
    "Stationary": lambda: pf.stationary(CHAIN),
    "Tempering": lambda: pf.parallel_tempering(PAIR, KEY, 256),
    "Thermodynamics": lambda: pf.thermodynamics(PAIR, [2.0, 1.0], pf.Exact()),
    "Training": lambda: pf.train(PAIR, DATA[:, :2], SGD, key=KEY, steps=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_every_result_prints_numbers_alone_and_in_a_batch(name):
    found = RESULTS[name]()
    batch = jax.tree.map(lambda x: np.broadcast_to(x, (5, *np.shape(x))), found)
    for printed in (repr(found), repr(batch)):
        assert printed.startswith(f"<{name}: ")
        assert re.search(r"\d\.\d", printed)
        assert "[" not in printed
        assert len(printed) < 250
    assert "batch of 5" in repr(batch)


def test_no_public_result_is_left_with_the_default_repr():
    kinds = [getattr(module, name) for module in (pf, pf.io, pf.papers) for name in module.__all__]
    classes = [x for x in kinds if isinstance(x, type) and dataclasses.is_dataclass(x)]
    results = [x for x in classes if not any(y.__name__.startswith("Abstract") for y in x.__mro__)]
    assert len(results) > 10
    # A dataclass generates its default, which so has no line in the class's own source.
    bare = {x.__name__ for x in results if "__repr__" not in inspect.getsource(x)}
    # These are settings and small records, and the default of `NamedModel` summarises its model.
    assert bare == {"Correlations", "Diagram", "Implicit", "NamedModel", "Schedule", "Unrolled"}


def test_a_history_prints_the_last_step_of_each_solve():
    residuals = np.array([[0.5, 0.25, np.nan], [0.5, 0.2, 0.125]])
    assert repr(pf.History(residuals, -2 * residuals)) == (
        "<History: batch of 2, 2 to 3 steps; last residual 0.125 to 0.25, "
        "last free energy -0.5 to -0.25>"
    )


@pytest.mark.slow
def test_stability_prints_its_eigenvalue():
    model = pf.Ising(PAIR.couplings)  # at m = 0, Weiss's Hessian is 1 - W
    printed = repr(pf.stability(model, pf.solve(model, pf.Weiss())))
    assert printed.startswith("<Stability: lowest eigenvalue 0.5, ")


@pytest.mark.slow
@pytest.mark.parametrize(("options", "method"), [({}, "TAP"), ({"key": KEY}, "sampling")])
def test_thermodynamics_names_its_method_even_out_of_jit_and_vmap(options, method):
    curve = jax.vmap(lambda model: pf.thermodynamics(model, [2.0], **options))
    assert jax.eval_shape(jax.jit(curve), stack([PAIR] * 2)).method == method


def test_the_name_of_a_free_energy_includes_its_settings():
    assert name_of(pf.Conditioned(pf.Plefka(3), 2)) == "Conditioned(Plefka(3), 2)"
    assert name_of(pf.Exact.for_graph(pf.lattice((6, 6)))) == "Exact"


@pytest.mark.slow
def test_a_sweep_over_free_energies_stacks_their_thermodynamics_and_names_each():
    def curve(key, free_energy):
        return pf.thermodynamics(PAIR, [2.0, 1.0], free_energy)

    found = pf.sweep(curve, {"free_energy": [pf.Weiss(), pf.Exact()]}).values
    assert found.method.tolist() == [["Weiss"], ["Exact"]]
    close(found.log_z[1, 0, 1], Enumerated(PAIR).log_z, 1e-12)
    assert repr(found).startswith(
        "<Thermodynamics: Weiss or Exact, batch of 2 × 1, 4 converged; T 1 to 2, energy -"
    )


@pytest.mark.slow
def test_the_diagnostics_of_a_fit_print_their_figures_and_warnings():
    fit = pf.fit(DATA, "nmf")
    report = dataclasses.replace(pf.assess(fit, DATA), warnings=("Too few rows.",))
    assert f"held-out log-likelihood {report.held_out:.6g} nats per row (" in repr(report)
    assert repr(report).endswith("\n  Too few rows.>")
    intervals = pf.bootstrap(fit, DATA, n_resamples=8)
    widths = np.diff(intervals.couplings, axis=0)[0][np.triu_indices(3, 1)]
    assert f"widths {widths.min():.3g} to {widths.max():.3g} for couplings" in repr(intervals)
    strength = pf.node_strength(fit, DATA, n_subsets=2)
    assert f"to {strength.strengths.max():.3g}, stability " in repr(strength)
    comparison = pf.compare(DATA[:100], DATA[100:], "nmf", n_permutations=8)
    assert f"p = {comparison.p_structure:.3g} for structure" in repr(comparison)


def test_tables_alignments_and_tasks_print_their_sizes(tmp_path):
    (table := tmp_path / "table.csv").write_text("a,b\n0,1\n1,0\n1,1\n")
    (family := tmp_path / "family.fa").write_text(">x\nMKLE\n>y\nMRLF\n")
    assert repr(pf.io.read_table(table)) == "<Table: 3 rows, 2 columns (a, b), 0 missing values>"
    assert "3 rows, 2 columns (a, b) of 2 states" in repr(pf.io.read_table(table, categorical=True))
    assert repr(pf.io.read_alignment(family)) == "<Alignment: 2 protein sequences, 4 columns>"
    assert repr(pf.papers.parity()) == "<Task: 4 patterns; 2 input, 1 output and 4 hidden units>"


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


def test_moments_plot_the_model_against_the_data(ax):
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
