"""Sparse and ordinal networks, their stability, and the comparison of groups."""

import json
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from oracles import Enumerated, close, slope
from parts import Truth
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp
from sklearn.linear_model import LogisticRegression

import plefka as pf

CHAIN = pf.lattice(6, [0.6, -0.5, 0.4, 0.15, 0.1], 0.2, periodic=False).to_dense()
DATA = Enumerated(CHAIN).draw(0, 400)
LEVELS = np.array([1.0, 2, 3, 4])
W = 0.3 * np.array([[0, 1, 0, 0], [1, 0, -1, 0], [0, -1, 0, 0.7], [0, 0, 0.7, 0]])
LOG_BASE = np.random.default_rng(0).normal(0, 0.3, (4, 4)) - 2.5 * np.outer(W.sum(axis=1), LEVELS)
RATINGS = Truth([(LEVELS, log_base, 0) for log_base in LOG_BASE], W, np.zeros(4))


NEEDS_PENALTY = getattr(LogisticRegression(), "penalty", None) == "l2"  # before scikit-learn 1.8


def ratings(seed, count):
    return np.random.default_rng(seed).choice(RATINGS.states, count, p=RATINGS.p)


def lasso_by_ebic(x, y, gamma):
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    found = [(-2 * np.log(np.where(y, y.mean(), 1 - y.mean())).sum(), *0 * x[0])]
    for penalty in np.abs(z.T @ (y - y.mean())).max() * np.geomspace(1, 1e-4, 100)[1:70]:
        options = {"l1_ratio": 1, "solver": "saga", "tol": 1e-9, "max_iter": 10_000}
        options |= {"penalty": "elasticnet"} if NEEDS_PENALTY else {}
        fitted = LogisticRegression(C=1 / penalty, random_state=0, **options).fit(z, y)
        deviance = 2 * np.logaddexp(0, (1 - 2 * y) * fitted.decision_function(z)).sum()
        price = np.log(len(y)) + 2 * gamma * np.log(x.shape[1])
        found.append(
            (deviance + price * np.count_nonzero(fitted.coef_), *fitted.coef_[0] / x.std(axis=0))
        )
    return min(found)[1:]


def test_elasso_is_a_lasso_for_each_column():
    x = (DATA + 1) / 2
    each = np.array(
        [np.insert(lasso_by_ebic(np.delete(x, i, 1), x[:, i], 0.5), i, 0) for i in range(6)]
    )
    for rule, kept in ("or", True), ("and", each * each.T != 0):
        found = pf.fit(DATA, "elasso", gamma=0.5, rule=rule)
        close(found.model.to_binary()[0], kept * (each + each.T) / 2, 1e-4)


def lasso_path_by_bounds(x, y, counts, price):
    """The slopes of least EBIC. Each is split in two positive parts, which makes a smooth loss."""
    size, k = counts.sum(), x.shape[1]
    means, rate = counts @ x / size, counts @ y / size
    deviations = np.sqrt(means * (1 - means))
    z = (x - means) / deviations
    design, bounds = np.c_[z, -z, np.ones(len(x))], [(0, None)] * 2 * k + [(None, None)]

    def loss(theta, penalty):
        logits, costs = design @ theta, np.r_[np.full(2 * k, penalty), 0]
        value = counts @ np.logaddexp(0, (1 - 2 * y) * logits) + costs @ theta
        return value, design.T @ (counts * (expit(logits) - y)) + costs

    theta, found = np.r_[np.zeros(2 * k), logit(rate)], []
    for penalty in np.abs(z.T @ (counts * y)).max() * np.geomspace(1 + 1e-9, 1e-4, 100):
        settings = {"jac": True, "bounds": bounds, "options": {"ftol": 0, "gtol": 1e-6}}
        theta = minimize(loss, theta, (penalty,), "L-BFGS-B", **settings).x
        slopes, deviance = (theta[:k] - theta[k:-1]) / deviations, 2 * loss(theta, 0)[0]
        found.append((deviance + price * np.count_nonzero(slopes), deviance, slopes))
        if len(found) >= 5 and found[-2][1] - deviance < 1e-5 * found[0][1]:
            break
    return min(found, key=lambda point: point[0])[2]


@pytest.mark.parametrize("seed", range(4))
def test_elasso_is_right_for_nearly_constant_columns(seed):
    rng = np.random.default_rng(seed)
    rare = 2 * rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 6)) > np.linspace(4, 6.5, 6)
    data = (rare ^ (rng.random(6) < 0.5)).astype(float)
    x, counts = np.unique(data, axis=0, return_counts=True)
    price, each = np.log(3000) + 0.5 * np.log(5), np.zeros((6, 6))
    for i, others in enumerate(~np.eye(6, dtype=bool)):
        each[i, others] = lasso_path_by_bounds(x[:, others], x[:, i], counts, price)
    found = pf.fit(data, "elasso", rule="or")
    assert found.converged
    close(found.model.to_binary()[0], (each + each.T) / 2, 1e-3)


def test_elasso_has_the_network_of_isingfit(shared):
    table = pf.io.read_table(shared("data/tables/adhd.csv"), exclude=["group"])
    known = pd.read_csv(shared("reference/isingfit_adhd.csv"), index_col=0).to_numpy()
    couplings, thresholds, _ = pf.fit(table, "elasso").model.to_binary()
    close(couplings + np.diag(thresholds), known, 1e-3)
    assert np.array_equal(couplings + np.eye(18) != 0, known != 0)


def case(name):
    return np.loadtxt(Path(__file__).with_name("cases") / f"{name}.csv", delimiter=",", skiprows=1)


def test_elasso_leaves_out_columns_whose_rarer_value_occurs_at_most_once():
    data, known = case("rare-columns"), case("rare-columns-isingfit")
    found = pf.fit(np.c_[data, np.ones(len(data))], "elasso")
    close(found.model.to_binary()[0], np.pad(known, (0, 1)), 1e-3)
    assert np.count_nonzero(found.model.couplings) == np.count_nonzero(known) == 2 * 19
    assert np.isfinite(found.model.fields).all()
    assert "at most once in the complete rows: '9', '10'" in " ".join(found.warnings)


@pytest.mark.slow
def test_elasso_ends_its_path_early_on_a_wide_table():
    # The network of 20 rows and 30 columns, from the paths of glmnet 4.1 at its default tolerance.
    close(pf.fit(case("wide"), "elasso").model.to_binary()[0], case("wide-glmnet"), 0.01)


def test_a_refit_matches_the_data_on_the_selected_edges():
    sparse, found = pf.fit(DATA, "elasso"), pf.fit(DATA, "elasso", refit=True)
    edges = np.asarray(sparse.model.couplings) != 0
    assert 0 < edges.sum() < 30
    assert np.array_equal(found.model.couplings != 0, edges)
    close(Enumerated(found.model).pairs[edges], (DATA.T @ DATA / 401)[edges], 1e-9)


def test_resamples_keep_the_settings_of_a_saved_fit_and_their_draws(tmp_path):
    pf.io.save(tmp_path / "fit", pf.fit(DATA, "elasso", gamma=50))
    found = pf.bootstrap(pf.io.load_fit(tmp_path / "fit"), DATA, n_resamples=20, level=0.8)
    assert (found.coupling_draws.shape, found.n_failed) == ((20, 6, 6), 0)
    assert not found.coupling_draws[:, 2:, 2:].any()
    close(found.fields, np.quantile(found.field_draws, [0.1, 0.9], axis=0), 1e-15)


@pytest.mark.slow
def test_the_ordinal_fit_maximises_its_pseudolikelihood_and_has_derivatives():
    data, upper = ratings(0, 300), np.triu_indices(4, 1)

    def loss(theta):
        w = np.zeros((4, 4))
        w[upper] = theta[:6]
        logits = theta[6:].reshape(4, 4) + (data @ (w + w.T))[..., None] * LEVELS
        chosen = np.take_along_axis(logits, data.astype(int)[..., None] - 1, 2)[..., 0]
        return np.mean(np.sum(logsumexp(logits, 2) - chosen, 1)) + 0.05 * theta[:6] @ theta[:6]

    def couplings(l2):
        return pf.fit(data, "pseudolikelihood", ordinal=True, l2=l2).model.operator.couplings

    close(couplings(0.1)[upper], minimize(loss, np.zeros(22), tol=1e-9).x[:6], 1e-5)
    close(jax.jacfwd(couplings)(0.1), slope(couplings, 0.1, 1e-3), 1e-4)


@pytest.mark.slow
def test_the_ordinal_fit_recovers_planted_couplings_and_generates_its_data():
    data = ratings(1, 20_000)
    data[np.random.default_rng(0).random(data.shape) < 0.005] = np.nan
    sparse, found = pf.fit(data, ordinal=True, l1="ebic"), pf.fit(data, ordinal=True)
    assert sparse.model.operator.couplings[0, 3] == 0
    close((sparse.model.operator.couplings, found.model.operator.couplings), (W, W), 0.03)
    close(pf.solve(found.model, pf.Exact()).means, RATINGS.means, 0.03)


def test_ordered_words_are_ranks_and_other_words_are_refused():
    data, words = ratings(0, 300), ["never", "some", "often", "always"]
    frame = pd.DataFrame(
        {
            k: pd.Categorical.from_codes(x.astype(int) - 1, words, True)
            for k, x in zip("abcd", data.T, strict=True)
        }
    )
    found, wanted = (pf.fit(x, "pseudolikelihood", ordinal=True, l2=0.1) for x in (frame, data))
    close(found.model, wanted.model, 1e-12)
    with pytest.raises(ValueError, match="order is not known"):
        pf.fit(frame.astype(str), ordinal=True)


@pytest.mark.slow
def test_the_command_fits_ratings_with_intervals_and_files(command, tmp_path):
    pd.DataFrame(ratings(0, 500), columns=["=a", "b", "c", "d"]).to_csv(
        tmp_path / "t.csv", index=False
    )
    files = [
        x for name in ("out", "plot", "matrix", "edges") for x in (f"--{name}", tmp_path / name)
    ]
    options = ["--ordinal", "--l1", "ebic", "--bootstrap", 20]
    done = command("fit", tmp_path / "t.csv", *options, *files, "--json")
    found, matrix = json.loads(done.out), pd.read_csv(tmp_path / "matrix", index_col=0)
    assert (done.code, matrix.index[0], matrix.columns[0]) == (0, "'=a", "'=a")
    close(matrix.to_numpy(), np.array(found["couplings"]), 1e-15)
    low, high = np.array(found["intervals"]["couplings"])
    assert low[0, 1] > 0 > high[1, 2]
    assert (tmp_path / "plot").read_bytes()[1:4] == b"PNG"
    drawn = json.loads(command("sample", tmp_path / "out", "--json").out)["samples"]
    close(np.mean(drawn, axis=0), RATINGS.means, 0.25)
    assert "Strongest pairs" in command("fit", tmp_path / "t.csv", *options).out


def test_the_matrix_in_binary_coding(tmp_path):
    pf.io.write_matrix(tmp_path / "m", CHAIN, coding="binary")
    close(pd.read_csv(tmp_path / "m", index_col=0).to_numpy(), CHAIN.to_binary()[0], 1e-15)


def test_strengths_are_stable_in_many_rows_and_not_in_noise():
    many, noise = Enumerated(CHAIN).draw(1, 5000), np.random.default_rng(0).random((5000, 6)) < 0.5
    found = pf.node_strength(fitted := pf.fit(many, "nmf"), many, n_subsets=40)
    close(found.strengths, np.abs(fitted.model.couplings).sum(axis=1), 1e-15)
    assert (found.stability, found.correlations.shape) == (0.75, (8, 40))
    assert pf.node_strength(pf.fit(noise, "nmf"), noise, n_subsets=40).stability < 0.3


@pytest.mark.slow
def test_compare_rejects_at_its_rate_and_finds_a_changed_edge():
    truth = Enumerated(CHAIN)
    found = [
        pf.compare(truth.draw(2 * k, 150), truth.draw(2 * k + 1, 250), "nmf", n_permutations=99)
        for k in range(200)
    ]
    p = np.array([(x.p_structure, x.p_strength) for x in found])
    for level in 0.05, 0.5:
        close(
            np.mean(p <= level + 1e-9, axis=0),
            [level] * 2 + 0 * p[0],
            3 * (level * (1 - level) / 200) ** 0.5,
        )
    other = Enumerated(pf.lattice(6, [0.6, 0.2, 0.4, 0.15, 0.1], 0.2, periodic=False).to_dense())
    frames = [pd.DataFrame(x, columns=[*"abcdef"]) for x in (DATA, other.draw(0, 400))]
    found = pf.compare(frames[0], frames[1][[*"fedcba"]], n_permutations=99)
    close(found.couplings[0], pf.fit(DATA, "elasso").model.couplings, 1e-5)
    assert np.argwhere(np.triu(found.p_edges < 0.05)).tolist() == [[1, 2]]


def test_compare_takes_ratings():
    first, second = ratings(0, 300), ratings(1, 300)
    second[:, 3] = 5 - second[:, 3]
    found = pf.compare(first, second, ordinal=True, n_permutations=49, l2=0.1)
    close((found.p_structure, found.p_edges[2, 3]), (0.02, 0.02), 1e-12)


def test_the_plot_shows_every_edge_with_neighbours_together():
    model, ax = pf.lattice((12, 12), periodic=False), plt.figure().gca()
    pf.plot.network(model, groups=["$a", "b"] * 72, ax=ax)
    ends = np.array(ax.collections[0].get_segments())
    assert len(ends) == 264
    assert np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1).mean() < 0.3
    assert [x.get_text() for x in ax.get_legend().get_texts()][1:] == ["$a", "b"]
    plt.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.fit(DATA, "elasso", rule="both"), "'and' or 'or'"),
        (lambda: pf.fit(DATA, "tap", gamma=1), "apply only to eLasso"),
        (lambda: pf.fit(DATA, "elasso", l1=0.1), "takes no l1"),
        (lambda: pf.fit(DATA, "tap", refit=True), "sparse network"),
        (lambda: pf.fit(DATA, ordinal=True, categorical=True), "either"),
        (lambda: jax.grad(lambda x: pf.fit(DATA, "elasso", gamma=x).model.offset)(1.0), "no deriv"),
        (lambda: pf.compare(DATA, DATA[:, :5]), "columns"),
        (lambda: pf.compare(DATA, DATA, "auto"), "named method"),
        (lambda: pf.plot.network(CHAIN, groups=[1, 2], ax=object()), "each of 6"),
        (lambda: pf.io.write_matrix("m", CHAIN, coding="0/1"), "'binary'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_level_that_nobody_chose_keeps_its_place():
    kind = pd.CategoricalDtype(["never", "some", "often"], ordered=True)
    frame = pd.DataFrame({"a": ["never", "often"], "b": ["some", "often"]}, dtype=kind)
    found = pf.fit(frame, "independent", ordinal=True)
    close(pf.solve(found.model, pf.Exact()).means, np.array([2, 2.5]), 1e-12)


def test_a_constant_rating_has_no_edges():
    found = pf.fit(np.c_[ratings(0, 100)[:, :3], np.full(100, 3)], ordinal=True, l2=0.1)
    assert not found.model.operator.couplings[3].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"method": "elasso"}, {"method": "pseudolikelihood", "l1": 0.2}]
)
def test_each_resample_of_a_refit_selects_its_own_edges(options, tmp_path):
    sparse, refitted = (pf.fit(DATA, refit=x, **options) for x in (False, True))
    pf.io.save(tmp_path / "fit", refitted)
    selected, found = (
        pf.bootstrap(x, DATA, n_resamples=20).coupling_draws
        for x in (sparse, pf.io.load_fit(tmp_path / "fit"))
    )
    assert np.array_equal(found != 0, selected != 0)
    assert len(np.unique(found != 0, axis=0)) > 1
    assert np.all(np.abs(found).sum(axis=(1, 2)) > np.abs(selected).sum(axis=(1, 2)))
    assert np.isfinite(pf.assess(refitted, DATA).held_out)


@pytest.mark.slow
def test_ratings_are_fitted_again_on_their_edges_and_each_resample_selects_its_own():
    data = ratings(0, 300)

    def fit(**options):
        return pf.fit(data, "pseudolikelihood", ordinal=True, pseudocount=1 / 301, **options)

    found = fit(l1="ebic")
    sparse = fit(l1=found.l1)
    wanted = fit(mask=sparse.model.operator.couplings != 0).model
    close((found.model, fit(l1=found.l1, refit=True).model), (wanted, wanted), 1e-6)
    selected, draws = (
        pf.bootstrap(x, data, n_resamples=20).coupling_draws for x in (sparse, found)
    )
    assert np.array_equal(draws != 0, selected != 0)
    assert len(np.unique(draws != 0, axis=0)) > 1
    assert np.all(np.abs(draws).sum(axis=(1, 2)) > np.abs(selected).sum(axis=(1, 2)))


def test_compare_says_when_a_network_is_empty():
    with pytest.warns(UserWarning, match="second group's network is empty"):
        found = pf.compare(DATA, np.random.default_rng(0).permuted(DATA, axis=0), n_permutations=9)
    assert (len(found.warnings), found.strengths[1]) == (1, 0)


def test_elasso_says_which_rows_it_left_out():
    gaps = np.where(np.arange(400)[:, None] % 12 == np.arange(6), np.nan, DATA)
    whole = gaps[~np.isnan(gaps).any(axis=1)]
    with pytest.warns(UserWarning, match=f"only the {len(whole)} complete rows"):
        close(pf.fit(gaps, "elasso").model, pf.fit(whole, "elasso").model, 1e-5)
    with pytest.raises(ValueError, match="no complete row"):
        pf.fit(gaps[np.isnan(gaps).any(axis=1)], "elasso")
    with pytest.warns(UserWarning, match=f"only the {2 * len(whole)} complete rows of 800"):
        assert len(pf.compare(gaps, gaps, n_permutations=1).warnings) == 1
