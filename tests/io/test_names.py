"""Names are text, a code is no rating, and a table may have a row for each spin."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import plefka as pf
from plefka._data.coding import recode
from plefka._data.grid import as_grid
from plefka._data.scales import on_one_scale
from plefka._fit.data.inputs import as_categories
from plefka.io import read_table
from plefka.sklearn import IsingEstimator

CASES = Path(__file__).with_name("cases")
UP = np.random.default_rng(0).random((12, 5)) < 0.5
SPINS = 2 * UP - 1


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "table").write_text(text)
        return read_table(tmp_path / "table", **options)

    return run


def named(names):
    return pd.DataFrame(UP.astype(int), columns=names.split("|")).to_csv(index=False)


@pytest.mark.parametrize(
    ("names", "wanted", "places"),
    [
        ("a|b|c|d|e", "E,b", [4, 1]),
        ("a|b|c|d|e", "5, 1-2", [4, 0, 1]),
        ("a|A|a,b|b|1-2", ["A", "a,b", "1-2"], [1, 2, 4]),
        ("a|b|a|a (2)|a", ["a (3)", "a (2)"], [2, 3]),
        ("0|2|3|7|12", "3,12", [2, 4]),
        ("0|2|3|7|12", "1-5", [0, 1, 2, 3, 4]),
        ("101|102|103|104|105", "2-3", [1, 2]),
        ("1|2|3|4|5", "1,3-4", [0, 2, 3]),
        ("sex|age|1990|1991|01", "1,3", [0, 2]),
    ],
)
def test_columns_are_chosen_by_names_or_by_positions(read, names, wanted, places):
    assert (
        read(named(names), columns=wanted, header=True).spins.tolist() == SPINS[:, places].tolist()
    )


@pytest.mark.parametrize("option", ["columns", "exclude"])
@pytest.mark.parametrize(
    ("names", "wanted", "message"),
    [
        ("a|b|c|d|e", "a,2", "only names, or only positions"),
        ("a|b|1|d|e", ["1", "2"], "only names, or only positions"),
        ("0|2|3|7|12", "3,4", "no column '4'. Choose columns by name: 0, 2, 3, 7, 12"),
        ("0|2|3|7|12", "4", "no column '4'"),
        ("0|2|3|7|12", "3-4", "could refer to positions"),
        ("Ab|AB|c|d|e", "ab", "could mean 'AB', 'Ab'"),
    ],
)
def test_a_list_that_can_mean_two_things_is_refused(read, option, names, wanted, message):
    with pytest.raises(ValueError, match=message):
        read(named(names), header=True, **{option: wanted})


def test_names_that_are_one_number_stay_apart(read):
    assert read(named("1E2|10E1|01|001|1"), header=True).names == ("1E2", "10E1", "01", "001", "1")
    table = read("well,b\n" + "1E2,1\n10E1,1.0\n01,２\n001,+2\n" * 3, categorical=True)
    assert table.coding == (("001", "01", "10E1", "1E2"), ("1", "２"))
    table = read("run,a\n1.1,0\n1.1,1\n1.10,0\n2,1\n2.0,0\n", trials="run")
    assert table.trials.tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize("labels", ["AA Aa aa", "AABB AaBb aabb", "A a T t", "T t", "SHH Shh Wnt"])
def test_levels_that_differ_only_in_case_stay_apart(read, labels):
    labels = labels.split()
    text = "g,b\n" + "".join(f"{x},{k}\n" for k in range(2) for x in labels)
    table = read(text, categorical=True, header=True)
    assert (table.coding[0], table.states[:, 0].tolist()) == (
        tuple(labels),
        [*range(len(labels))] * 2,
    )
    assert "differ only in letter case, and were read as different labels" in table.notes[0]


@pytest.mark.parametrize(("low", "high"), [("A", "a"), ("Aa", "aa"), ("01", "1")])
def test_two_names_of_one_word_or_number_are_two_spins(read, low, high):
    text = f"g,h\n{low},{low}\n{high},{low}\n{low},{low}\n"
    table = read(text)
    assert table.spins.T.tolist() == [[-1, 1, -1], [-1] * 3]
    assert read(text, columns="g", positive=low).spins.T.tolist() == [[1, -1, 1]]
    again = recode(as_grid([[high], [low]]), ["g"], table.coding[:1])
    assert again.tolist() == [[1], [-1]]


def test_a_missing_code_takes_only_the_name_that_is_spelled_so(read):
    text = "g,h,n\n" + "AA,AA,0\nAa,BB,00\naa,DK,1\n" * 2
    table = read(text, categorical=True, missing=["aa", "00", "dk"])
    assert table.states[:3].T.tolist() == [[0, 1, -1], [0, 1, -1], [0, -1, 1]]


@pytest.mark.parametrize("cells", ["No yes YES no", "n Y y N", "Female Male male FEMALE"])
def test_two_answers_may_be_spelled_in_any_case(read, cells):
    text = "a,b\n" + "".join(f"{x},{k % 2}\n" for k, x in enumerate(cells.split()))
    assert read(text).spins[:, 0].tolist() == [-1, 1, 1, -1]


@pytest.mark.parametrize("cells", ["AA,Aa,aa", "A,a,B", "x,X,", "Y,y", "Done,done", "0,1,01"])
def test_spins_whose_names_may_be_one_or_two_are_refused(read, cells):
    with pytest.raises(ValueError, match=r"'g'.* differ only in (letter case|how the number)"):
        read("g,b\n" + "".join(f"{x},{k}\n" for k in range(2) for x in cells.split(",")))


def likeliest_couplings(rows):
    """Maximise the likelihood of the observed ratings from 1 to 5, by a sum over all states."""
    states = np.array([*itertools.product(range(1, 6), repeat=rows.shape[1])])
    i, j = np.triu_indices(rows.shape[1], 1)
    levels = (states[..., None] == np.arange(2, 6)).reshape(len(states), -1)
    terms = np.c_[(states[:, i] - 3) * (states[:, j] - 3), levels]
    agree = ((rows[:, None] == states) | (rows[:, None] == 99)).all(axis=2)

    def loss(theta):
        p = np.exp(terms @ theta - logsumexp(terms @ theta))
        observed = agree @ p
        return -np.log(observed).mean(), p * (1 - (agree.T / observed).mean(axis=1)) @ terms

    found = minimize(loss, np.zeros(terms.shape[1]), jac=True)
    assert found.success
    return found.x[: len(i)]


@pytest.mark.slow
def test_99_is_no_rating():
    path = CASES / "ratings-99.csv"
    with pytest.raises(ValueError, match=r"from 1 to 5: 99 in column .*missing=\['99'\]"):
        pf.fit(read_table(path, categorical=True), ordinal=True)
    table = read_table(path, categorical=True, missing="99")
    wanted = likeliest_couplings(np.loadtxt(path, delimiter=",", skiprows=1))
    # Each coupling's standard error is above 0.04. The penalty of "auto" may use all of that, while
    # pseudolikelihood and maximum likelihood of the same rows differ by a small part of it.
    for method, tolerance in ("pseudolikelihood", 0.01), ("auto", 0.04):
        couplings = np.asarray(pf.fit(table, method, ordinal=True).model.operator.couplings)
        assert couplings[np.triu_indices(4, 1)] == pytest.approx(wanted, abs=tolerance)


def ratings(scale, more):
    return np.c_[[*scale, *scale, *more], np.resize(scale, 2 * len(scale) + len(more))]


@pytest.mark.parametrize(
    ("scale", "codes"),
    [
        (range(1, 6), [-99]),
        (range(1, 6), [9]),
        (range(1, 6), [-1]),
        (range(1, 6), [-3, -2, -1]),
        (range(1, 5), [-1, 99]),
        (range(1, 6), [8, 9]),
        (range(1, 5), [7, 8, 9]),
        (range(1, 4), [7, 8, 9]),
        (range(11), [-9]),
        (range(1, 4), [66, 77, 88, 99]),
        (range(1, 6), [-99, 99, 999]),
        (range(1, 4), [96, 97, 98, 99]),
        (range(11), [-77]),
        (range(1, 21), [99]),
        (range(-2, 3), [55]),
        ([0, 1], [98, 99]),
    ],
)
def test_codes_far_outside_a_scale_are_named(scale, codes):
    with pytest.raises(ValueError, match=rf"missing=\[{', '.join(repr(str(x)) for x in codes)}\]"):
        on_one_scale(as_categories(ratings(scale, codes)))


@pytest.mark.parametrize(
    "scale",
    [
        range(1, 10),
        [0, 1, 2, 5, 10],
        [0, 25, 50, 75, 99],
        [1, 2, 6, 7],
        [1, 99],
        [-2, -1, 1, 2],
        [-1, 0, 1, 2, 3],
        [1, 5, 9],
        [1, 2, 3, 5, 8],
        [1, 2, 3, 4, 7],
    ],
)
def test_an_uneven_scale_holds_no_code(scale):
    assert on_one_scale(as_categories(ratings(scale, [])))[1].tolist() == [*scale]


def test_a_code_does_not_pass_a_threshold_or_become_a_spin(read):
    for text, options in ("1,2\n3,4\n99,5\n3,1\n", {"threshold": 2}), ("0,0\n1,99\n1,0\n", {}):
        with pytest.raises(ValueError, match=r"missing=\['99'\]"):
            read("a,b\n" + text, **options)
    counts = read("a,b\n0,1\n2,0\n9,40\n0,0\n", threshold=0)
    assert counts.spins.T.tolist() == [[-1, 1, 1, -1], [1, -1, 1, -1]]


@pytest.mark.parametrize("code", [99, -99, -1])
@pytest.mark.parametrize(
    "other",
    [
        np.arange(40) * 7 % 61 + 38,
        np.arange(40) % 4 + 18,
        np.linspace(-2, 2, 40),
        np.arange(40) % 2,
    ],
    ids=["age", "age of students", "score", "sex"],
)
def test_a_column_on_another_scale_hides_no_code(read, other, code):
    answers = ratings(range(1, 6), [code, 3] * 15)
    text = pd.DataFrame(answers, columns=[*"ab"]).assign(other=other).to_csv(index=False)
    with pytest.raises(ValueError, match=f"from [01] to 5: {code} in column 'a'"):
        read(text, threshold=3)
    spins = read(text, threshold=3, missing=str(code)).spins[:, :2]
    assert spins.tolist() == np.where(answers == code, 0, np.where(answers > 3, 1, -1)).tolist()


def test_counts_and_spins_beside_ratings_hold_no_code(read):
    counts = np.array([[0, 1, 2, 66, 0], [0, 1, 0, 3, 40], [0, 2, 17, 1, 0]]).T
    for cells in counts, np.c_[[1, 2, 3, 4, 5, 1], [-1, 1] * 3]:
        table = read(pd.DataFrame(cells).add_prefix("v").to_csv(index=False), threshold=0)
        assert table.spins.tolist() == np.where(cells > 0, 1, -1).tolist()


COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(2, (12, 3)), columns=[*"abc"])


@pytest.mark.parametrize(
    ("frame", "line"),
    [
        (pd.concat([COUNTS, COUNTS.sum().to_frame("Total").T]), 14),
        (pd.concat([COUNTS.sum().to_frame("Everyone").T, COUNTS]), 2),
        (pd.concat([COUNTS, COUNTS.sum().to_frame().T], ignore_index=True), 14),
        (pd.concat([COUNTS / 7, (COUNTS / 7).sum().to_frame("").T]).round(4), 14),
        (pd.concat([COUNTS, COUNTS.agg(["mean", "std"])]), 14),
    ],
)
def test_a_row_of_totals_is_no_sample(read, frame, line):
    for options in {}, {"columns": "a,b,c"}:
        with pytest.raises(ValueError, match=f"row of totals on line {line},"):
            read(frame.to_csv(), threshold=2, **options)


def test_a_row_of_totals_is_no_spin_of_a_transposed_table(read):
    text = COUNTS.assign(Total=COUNTS.sum(axis=1)).T.to_csv()
    with pytest.raises(ValueError, match=r"'Total' seems to hold totals.*exclude option"):
        read(text, threshold=2, transpose=True)
    table = read(text, threshold=2, transpose=True, exclude="Total")
    assert table.spins.tolist() == np.where(COUNTS > 2, 1, -1).tolist()


def test_an_answer_or_a_name_is_no_total(read):
    for last in ["Good", "Poor"] * 5 + ["Good", "Average"], [*"abcdefghijk", "Max"]:
        table = read(COUNTS.set_axis(last).to_csv(), threshold=2)
        assert table.spins.tolist() == np.where(COUNTS > 2, 1, -1).tolist()


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_a_point_and_a_comma_before_three_digits_are_treated_alike(read, mark, other):
    text = f"a;b\n1{mark}310;5\n80;300\n80;7\n"
    for options in {"threshold": 50}, {"columns": "a"}, {"categorical": True}:
        with pytest.raises(ValueError, match="thousands or decimals"):
            read(text, **options)
    assert read(text, threshold=99, decimal=other).spins[:, 0].tolist() == [1, -1, -1]
    assert read(text, threshold=50, decimal=mark).spins[:, 0].tolist() == [-1, 1, 1]
    # Another number of the table shows what the mark is; or else its size makes no difference.
    assert read(text.replace(";5", f";0{mark}512"), threshold=50).spins[0].tolist() == [-1, -1]
    assert read(f"a;b\n1{mark}000;0\n0;1\n0;0\n").spins[:, 0].tolist() == [1, -1, -1]


def test_blanks_may_group_thousands(read):
    table = read("a;b\n1 310,5;12\n80;2\u202f000\n80;7\n", threshold=1000)
    assert table.spins.T.tolist() == [[1, -1, -1], [-1, 1, -1]]


def test_a_typo_among_two_labels_is_named_and_costs_no_column(read):
    with pytest.raises(ValueError, match=r"unexpected value 'Checked\.' on line 14"):
        read("a,b\n" + "Checked,Unchecked\nUnchecked,Checked\n" * 6 + "Checked.,Checked\n")


VOTERS = [f"voter {x}" for x in "ABCDE"]
ABOUT = pd.DataFrame({"id": [17, 4, 9, 30, 2], "party": [0, 1, 1, 0, 1], "member": VOTERS})
VOTES = ABOUT.join(pd.DataFrame(UP.T.astype(int)).add_prefix("vote"))
WRITERS = {
    "csv": lambda path: VOTES.to_csv(path, index=False),
    "txt": lambda path: VOTES.to_csv(path, sep=";", index=False, lineterminator=";\r\n"),
    "xlsx": lambda path: VOTES.to_excel(path, index=False),
    "parquet": VOTES.to_parquet,
    "sav": lambda path: pyreadstat.write_sav(VOTES, path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_metadata_is_left_out_before_the_table_is_transposed(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"votes.{suffix}")
    table = read_table(path, transpose=True, exclude="id,party")
    assert (table.names, table.spins.tolist()) == (tuple(VOTERS), SPINS.tolist())
    table = read_table(path, transpose=True, exclude=["id", "party", "voter A"])
    assert table.spins.tolist() == SPINS[:, 1:].tolist()
    table = read_table(path, transpose=True, exclude="id,party,member")
    assert table.spins.tolist() == SPINS.tolist()
    with pytest.raises(ValueError, match=r"column 'member' .*name it in the exclude option"):
        read_table(path, transpose=True)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    "samples", [[f"s{k}" for k in range(12)], range(12), range(101, 113), None]
)
def test_positions_count_the_spins_of_a_transposed_table(read, samples, index):
    frame = pd.DataFrame(UP.T.astype(int), pd.Index(VOTERS, name="member"), samples)
    text = frame.to_csv(index=index, header=samples is not None)
    table = read(text, transpose=True, exclude="2")
    assert table.spins.tolist() == SPINS[:, [0, 2, 3, 4]].tolist()
    assert table.names == tuple(np.delete(VOTERS if index else [*"12345"], 1))
    assert read(text, transpose=True, columns="1-2").spins.tolist() == SPINS[:, :2].tolist()


def test_the_senate(shared):
    path = shared("data/tables/Senate.rda")
    table = read_table(path, transpose=True, exclude="id,statecode,state,party,member")
    assert table.spins.shape == (672, 102)
    assert np.count_nonzero(table.spins[:, table.names.index("MILLER")]) == 69


def test_a_wide_table_gets_the_hint_as_it_is_read(read):
    wide = pd.DataFrame(UP.T.astype(int)).to_csv(index=False, header=False)
    assert "12 columns but only 5 rows. If those rows are variables" in read(wide).notes[0]
    assert read(wide, transpose=True).notes == ()


def test_an_estimator_has_the_features_that_it_fitted():
    frame = pd.DataFrame(UP, columns=[*"abcde"]).assign(id=range(12))
    with pytest.warns(UserWarning, match="'id'"):
        estimator = IsingEstimator("independent").fit(frame)
    assert (estimator.n_features_in_, [*estimator.feature_names_in_]) == (5, [*"abcde"])
    assert not hasattr(estimator.fit(pd.DataFrame(UP)), "feature_names_in_")


def test_rows_with_survey_weights_are_dropped_with_them():
    frame = pd.read_csv(CASES / "weighted.csv")
    weights, spins = frame.pop("weight").to_numpy(), 2.0 * frame.to_numpy() - 1

    def strengths(weights):
        """Return the strengths under naive mean field, with a pseudocount of one fifth."""
        probabilities = 0.8 * weights / weights.sum()
        rows = spins[: len(weights)]
        second = (rows.T * probabilities) @ rows + 0.2 * np.eye(4)
        inverse = np.linalg.inv(second - np.outer(probabilities @ rows, probabilities @ rows))
        return np.abs(inverse).sum(axis=1) - inverse.diagonal()

    def found(count):
        rows, options = frame[:count], {"weights": weights[:count], "block_length": 1}
        fit = pf.fit(rows, "nmf", pseudocount=0.2, **options)
        return pf.node_strength(fit, rows, n_subsets=4, **options)

    assert found(len(frame)).strengths == pytest.approx(strengths(weights), rel=1e-5)
    # Of ten rows, every subset can be listed. Each that is drawn must be one of them.
    # The smallest are left out, since two or three rows may give all nodes the same strength.
    few, whole = found(10), strengths(weights[:10])
    for dropped, correlations in zip(few.dropped[:6], few.correlations[:6], strict=True):
        subsets = itertools.combinations(range(10), round(10 * (1 - dropped)))
        kept = (weights[:10] * np.isin(range(10), subset) for subset in subsets)
        with np.errstate(invalid="ignore"):
            possible = np.nan_to_num([np.corrcoef(strengths(x), whole)[0, 1] for x in kept])
        assert np.abs(correlations[:, None] - possible).min(axis=1).max() < 1e-5
