"""Figures of networks: what they show, and that they can be read."""

import dataclasses
import pickle

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from oracles import Enumerated, close
from scipy.spatial.distance import cdist, pdist

import plefka as pf
from plefka._fit.diagnostics.analysis import Analysis
from plefka.plot._report import pages_of

CHAIN = pf.Ising(np.diag(x := [0.6, -0.5, 0.4], 1) + np.diag(x, -1), 0.2)
DATA = Enumerated(CHAIN).draw(0, 400)
QUESTION = "How often in the past two weeks have you been bothered by poor appetite or overeating?"


def axes(width=6.0, height=5.4):
    return Figure((width, height), layout="constrained").subplots()


def drawn(ax):
    FigureCanvasAgg(ax.figure).draw()
    return ax


def boxes(texts):
    shown = [x for x in texts if x.get_visible() and x.get_text()]
    return np.array([x.get_window_extent().extents for x in shown]).reshape(-1, 4)


def overlaps(found):
    meet = np.all((found[:, None, :2] < found[:, 2:]) & (found[:, None, 2:] > found[:, :2]), axis=2)
    return np.triu(meet, 1).sum()


def words(texts):
    return [" ".join(x.get_text().split()) for x in texts if x.get_visible() and x.get_text()]


def check_readable(ax, n):
    """Every name is shown within the axes, clear of the other names and of the other nodes."""
    found = boxes(drawn(ax).texts)
    assert (len(found), overlaps(found)) == (n, 0)
    assert np.all((found[:, :2] >= ax.bbox.min) & (found[:, 2:] <= ax.bbox.max))
    nodes = ax.transData.transform(np.vstack([x.get_offsets() for x in ax.collections[1:-1]]))
    radius = ax.collections[1].get_sizes()[0] ** 0.5 / 2 * ax.figure.dpi / 72
    gaps = np.maximum(np.maximum(found[:, None, :2] - nodes, nodes - found[:, None, 2:]), 0)
    assert np.sum(np.linalg.norm(gaps, axis=2) < radius, axis=1).max() <= 1


def camps(n, within, between, noise, seed=0):
    rng = np.random.default_rng(seed)
    side = rng.permutation(n) < n // 2
    upper = np.where(side[:, None] == side, within, between) + rng.normal(0, noise, (n, n))
    return pf.Ising(np.triu(upper, 1) + np.triu(upper, 1).T), side


def named(names, data=None):
    data = np.random.default_rng(0).random((400, len(names))) < 0.5 if data is None else data
    return dataclasses.replace(pf.fit(data, "nmf"), names=tuple(names))


@pytest.mark.parametrize(
    ("n", "name"),
    [
        (17, "aid-to-nicaraguan-{}"),
        (50, "{}"),
        pytest.param(100, "SENATOR{}", marks=pytest.mark.slow),
    ],
)
def test_no_labels_overlap_at_any_size(n, name):
    labels = [*map(name.format, range(n))]
    ax = pf.plot.network(camps(n, 0.1, -0.05, 0.1)[0], labels=labels, ax=axes(8, 7))
    check_readable(ax, n)
    ax.figure.set_size_inches(6, 5)
    check_readable(ax, n)


def test_names_that_cannot_fit_are_counted():
    labels = [f"a long name {k}" for k in range(50)]
    ax = drawn(pf.plot.network(camps(50, 0.1, 0, 0.1)[0], labels=labels, ax=axes(2.6, 2.6)))
    *shown, note = words(ax.texts)
    assert (note, overlaps(boxes(ax.texts))) == (f"{len(shown)} of 50 names fit", 0)


@pytest.mark.parametrize(("within", "between"), [(0.05, -0.05), (0, -0.1), (0.1, 0)])
def test_opponents_stand_apart(within, between):
    model, side = camps(40, within, between, 0.05)
    x = pf.plot.layout(model)[:, 0]
    assert max(x[side].min() - x[~side].max(), x[~side].min() - x[side].max()) > 0.1


def test_lone_nodes_do_not_squeeze_the_rest():
    places = pf.plot.layout(pf.Ising(np.pad(camps(12, 0.3, 0.1, 0.1)[0].couplings, (0, 6))))
    assert np.ptp(places[:12, 0]) > 0.7 * np.ptp(places[:, 0])
    assert pdist(places).min() > 0.15
    assert cdist(places[:12], places[12:]).min() > 0.2


@pytest.mark.parametrize("couplings", [[[0.0]], np.zeros((3, 3)), [[0, -1.0], [-1, 0]]])
def test_the_smallest_networks_are_drawn(couplings):
    model = pf.Ising(couplings)
    check_readable(pf.plot.network(model, groups="community", ax=axes()), len(couplings))
    image = pf.plot.couplings(model, order="community", ax=axes()).images[0].get_array()
    close(np.asarray(image), np.array(couplings), 0)


def test_positions_labels_and_colours_are_the_users():
    places, ax = {"3": (0, 0), "2": (1, 0), "1": (1, 1), "0": (0, 1)}, axes()
    options = {"labels": {0: "first", 1: ""}, "colors": {"b": "gold"}, "edge_colors": ("g", "m")}
    drawn(pf.plot.network(CHAIN, groups=[*"aabb"], positions=places, **options, ax=ax))
    assert ax.collections[2].get_offsets().tolist() == [[1, 0], [0, 0]]
    assert tuple(ax.collections[2].get_facecolor()[0]) == to_rgba("gold")
    assert words(ax.texts) == ["first", "2", "3"]
    assert [(*x[:3], 1) for x in ax.collections[0].get_color()] == [*map(to_rgba, "gmg")]
    assert words(drawn(pickle.loads(pickle.dumps(ax))).texts) == ["first", "2", "3"]


def test_an_edge_bends_around_a_node_in_its_way():
    ax = pf.plot.network(CHAIN, positions=[(0, 0), (2, 0), (1, 0), (1, 1)], ax=axes())
    *straight, bent = ax.collections[0].get_segments()
    assert [*map(len, straight)] == [2, 2]
    close(bent[[0, -1]], np.array([[0.0, 0], [2, 0]]), 1e-12)
    assert cdist(bent, [(1, 0)]).min() > 0.05


def test_groups_differ_from_each_other_and_from_the_edges():
    ax = pf.plot.network(camps(12, 0.1, -0.1, 0)[0], groups=range(12), ax=axes())
    fills = np.array([x.get_facecolor()[0, :3] for x in ax.collections[1:-1]])
    assert cdist(fills, ax.collections[0].get_color()[:, :3]).min() > 0.35
    shapes = [x.get_paths()[0].vertices.tobytes() for x in ax.collections[1:-1]]
    assert len({*zip(map(tuple, fills), shapes, strict=True)}) == 12


def test_the_matrix_of_a_fit_is_ordered_by_community():
    model, side = camps(8, 0.3, 0, 0)
    fit = named("abcdefgh", Enumerated(model).draw(0, 400))
    ax = drawn(pf.plot.couplings(fit, ax=axes()))
    order = [*map(fit.names.index, words(ax.get_yticklabels()))]
    assert np.count_nonzero(np.diff(side[order])) == 1
    close(np.asarray(ax.images[0].get_array()), fit.model.couplings[np.ix_(order, order)], 0)
    given = pf.plot.couplings(fit, order="given", ax=axes())
    assert words(given.get_yticklabels()) == [*fit.names]


def test_a_large_matrix_names_as_many_rows_as_fit():
    labels = [f"$cell_{k}_$" for k in range(200)]
    ax = drawn(pf.plot.couplings(camps(200, 0.1, 0, 0)[0], labels=labels, ax=axes(4, 3.5)))
    for ticks in ax.get_xticklabels(), ax.get_yticklabels():
        assert (len(ticks) > 15, overlaps(boxes(ticks))) == (True, 0)
    assert words(ticks) == [labels[round(y)] for y in ax.get_yticks()]


@pytest.mark.parametrize("draw", [pf.plot.network, pf.plot.couplings, pf.plot.centrality])
def test_names_stay_text(draw):
    # Of matplotlib's own fonts, only STIX has the last letter. A missing one would warn.
    names = ["$5 to $10^", QUESTION, "тревога", "άγχος の"]
    ax = drawn(draw(named(names, DATA), ax=axes(8, 6)))
    shown = " | ".join(words([*ax.texts, *ax.get_yticklabels()]))
    assert [name for name in names if name not in shown] == []


def test_a_name_that_no_font_has_is_numbered_with_a_warning():
    with pytest.warns(UserWarning, match="No installed font.*Install"):
        ax = pf.plot.network(CHAIN, labels=["a", "b\U000e0080", "c", "d"], ax=axes())
    assert words(drawn(ax).texts) == ["a", "#2", "c", "d"]


def test_intervals_centrality_and_stability_show_their_numbers():
    fit = named("abcd", DATA)
    found, couplings = pf.bootstrap(fit, DATA, n_resamples=20), np.asarray(fit.model.couplings)
    ax = drawn(pf.plot.intervals(fit, found, ax=axes()))
    pairs = [[*map("abcd".index, x.split(" – "))] for x in words(ax.get_yticklabels())]
    i, j = np.transpose(pairs)
    close(ax.lines[1].get_xdata(), -np.sort(-couplings[np.triu_indices(4, 1)]), 0)
    close(ax.lines[1].get_xdata(), couplings[i, j], 0)
    close(np.array(ax.collections[0].get_segments())[..., 0].T, found.couplings[:, i, j], 0)

    ax = drawn(pf.plot.centrality(CHAIN, ax=axes()))
    assert words(ax.get_yticklabels()) == [*"1203"]
    close(ax.lines[0].get_xdata(), np.array([1.1, 0.9, 0.6, 0.4]), 1e-6)
    close(ax.lines[1].get_xdata(), np.array([0.1, -0.1, 0.6, 0.4]), 1e-6)

    strength = pf.node_strength(fit, DATA, n_subsets=5)
    close(strength.influences, couplings.sum(axis=1), 1e-6)
    ax = pf.plot.stability(strength, ax=axes())
    close(ax.lines[1].get_ydata(), strength.influence_correlations.mean(axis=1), 0)
    assert f"CS = {strength.stability:.2f}" in ax.get_legend().get_texts()[0].get_text()


def test_activity_has_binomial_error_bars_and_no_entry_without_data():
    report = pf.assess(pf.fit(DATA, "nmf"), DATA)
    shares = np.bincount(np.sum(DATA > 0, axis=1)) / 400
    bars = np.array(pf.plot.activity(report, ax=axes()).collections[0].get_segments())
    close(np.ptp(bars[..., 1], axis=1) / 2, np.sqrt(shares * (1 - shares) / 400), 1e-6)
    gaps = np.where(np.arange(400)[:, None] % 4 == np.arange(4), np.nan, DATA)
    ax = pf.plot.activity(pf.assess(pf.fit(DATA, "nmf"), gaps), ax=axes())
    assert words(ax.get_legend().get_texts()) == ["model", "independent"]


def test_rows_that_repeat_do_not_narrow_the_error_bars():
    fit = pf.fit(DATA, "nmf")
    once, again = pf.assess(fit, DATA), pf.assess(fit, DATA.repeat(5, axis=0), block_length=20)
    close(again.data_activity_error / once.data_activity_error, np.ones(5), 0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": np.zeros((4, 3))}, "two finite numbers"),
        ({"positions": {"0": (0, 0)}}, "has no entry for '1'"),
        ({"labels": {"x": "y"}}, "names 'x'"),
        ({"labels": "abcd"}, "each of 4"),
        ({"colors": ["red", "green", "blue", "sad"]}, "contains 'sad'"),
        ({"edge_colors": "red"}, "two colours"),
        ({"max_edges": 0}, "max_edges"),
    ],
)
def test_bad_options_are_named_before_anything_is_drawn(options, message):
    with pytest.raises(ValueError, match=message):
        pf.plot.network(CHAIN, **options, ax=object())


def test_drawing_changes_no_setting():
    before = dict(matplotlib.rcParams)
    drawn(pf.plot.network(CHAIN, labels=[*"abcの"], ax=axes()))
    assert dict(matplotlib.rcParams) == before


PUBLIC = {
    "tables/house-votes-84.data": {},
    "tables/adhd.csv": {"exclude": "group"},
    "tables/wenchuan.csv": {"threshold": 2},
    "tables/Senate.rda": {"transpose": True, "exclude": "id,statecode,state,party,member"},
    "neural/retina50.mat": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_tables_can_be_read(shared, name):
    table = pf.io.read_table(path := shared(f"data/{name}"), **PUBLIC[name])
    fit = pf.fit(table, "nmf", pseudocount=0.3)
    for number, page in enumerate(pages_of(Analysis(fit, 0, 0, {}, []))[:2]):
        page.draw(figure := Figure((page.width, page.height), layout="constrained"))
        if number == 0:
            check_readable(figure.axes[0], len(fit.names))
        else:
            ticks = boxes(drawn(figure.axes[0]).get_yticklabels())
            assert (len(ticks), overlaps(ticks)) == (len(fit.names), 0)
    if "Senate" in name:
        import rdata

        party = rdata.read_rda(path, default_encoding="utf-8")["Senate"]["party"].to_numpy(int)
        places = pf.plot.layout(fit)
        centres = [places[party == k].mean(axis=0) for k in (0, 1)]
        # A few moderates may stand nearer to the other party.
        assert np.sum(cdist(places, centres).argmin(axis=1) != party) <= 5
