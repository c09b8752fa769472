import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import Enumerated, close, random_model

import plefka as pf

MODEL = random_model(0, 5, 0.8)
DATA = Enumerated(MODEL).draw(0, 600)
UP = DATA > 0


@pytest.mark.parametrize(
    "data",
    [
        UP,
        UP.astype(np.uint8),
        UP + 1,
        UP.tolist(),
        jnp.asarray(DATA),
        np.where(UP, "Yes", "no"),
        scipy.sparse.csr_array(UP),
        scipy.sparse.coo_matrix(UP.astype(float)),
        pd.DataFrame(UP).astype("boolean"),
        pd.DataFrame(UP.astype(int)).astype("Int64"),
        pd.DataFrame(np.where(UP, "b", "a")).astype("category"),
    ],
    ids=lambda data: type(data).__name__,
)
def test_every_container_and_coding_gives_the_same_fit(data):
    close(
        pf.fit(data, "nmf").model.couplings[0, 1],
        -np.linalg.inv(np.cov(DATA.T, ddof=0))[0, 1],
        1e-12,
    )


@pytest.mark.slow
def test_traced_rows_may_be_coded_in_three_ways():
    found = jax.vmap(lambda x: pf.fit(x, "nmf").model.fields)(np.stack([DATA, UP, UP + 1, UP * 3]))
    close(found[:3], np.tile(pf.fit(DATA, "nmf").model.fields, (3, 1)), 1e-12)
    assert np.isnan(found[3]).all()


def test_a_frames_names_codings_and_gaps_reach_the_fit():
    frame = pd.DataFrame({"id": np.arange(600), "a": UP[:, 0], "b": np.where(UP[:, 1], "m", "f")})
    frame = frame.astype({"a": "boolean"})
    frame.loc[:9, "a"] = pd.NA
    with pytest.warns(UserWarning, match="Left out column 'id'"):
        found = pf.fit(frame, "independent")
    assert (found.names, found.coding) == (("a", "b"), (("False", "True"), ("f", "m")))
    assert "10 values are missing" in found.notes[-1]
    close(np.tanh(found.model.fields), np.array([DATA[10:, 0].mean(), DATA[:, 1].mean()]), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tap", "auto"])
def test_a_table_with_no_complete_row_is_fitted_from_the_rest(method):
    model = random_model(0, 5, 0.4)
    data = Enumerated(model).draw(0, 20_000)
    data[np.arange(20_000), np.arange(20_000) % 5] = np.nan
    close(pf.fit(data, method).model, model, 0.06)


def test_columns_never_observed_together_are_named():
    data = DATA.copy()
    data[:300, 0] = data[300:, 1] = np.nan
    assert "same row: '1' and '2'" in " ".join(pf.assess(pf.fit(data), data).warnings)


def test_the_default_gives_constant_columns_no_coupling():
    assert not np.asarray(pf.fit(np.c_[DATA[:, :3], np.ones((600, 2))]).model.couplings)[3:].any()


def test_weights_that_sum_to_one_count_as_many_rows():
    found = pf.fit(DATA, weights=np.full(600, 1 / 600))
    close((found.n_samples, found.pseudocount), (600, 1 / 601), 1e-9)


@pytest.mark.parametrize(("low", "high"), [("low", "high"), ("m", "f")])
def test_an_ordered_category_keeps_its_order(low, high):
    levels = pd.Categorical(np.where(UP[:, 0], high, low), [low, high], ordered=True)
    assert pf.fit(pd.DataFrame({"a": levels}), "independent").coding == ((low, high),)


SINGULAR = {
    "constant: '5'": np.c_[DATA[:, :4], np.ones(600)],
    "duplicates or opposites: '1' and '5'": np.c_[DATA[:, :4], -DATA[:, 0]],
    "4 rows for 5 columns": np.array(
        [[1, 0, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 1, 0, 0], [0, 0, 0, 1, 0]]
    ),
}


@pytest.mark.parametrize("cause", SINGULAR)
@pytest.mark.parametrize("method", ["nmf", "tap", "bethe", "exact", "pseudolikelihood"])
def test_singular_data_is_refused_by_name_and_the_remedy_works(cause, method):
    with pytest.raises(ValueError, match=f"singular.*{cause}.*pseudocount"):
        pf.fit(SINGULAR[cause], method)
    found = pf.fit(SINGULAR[cause], method, pseudocount=0.01)
    assert found.converged
    assert np.isfinite(found.model.couplings).all()


@pytest.mark.slow
def test_a_pair_never_seen_together_is_warned_of():
    data = DATA[(DATA[:, 0] < 0) | (DATA[:, 1] < 0)]
    with pytest.warns(UserWarning, match="never seen together in the columns '1' and '2'"):
        pf.fit(data, "exact")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"method": "mle"}, "no method 'mle'.*pseudolikelihood"),
        (DATA, {"l2": 0.1}, "takes no l2.*pseudocount"),
        (DATA, {"method": "exact", "l2": -1}, "zero or more"),
        (DATA, {"pseudocount": 2}, r"k / \(N \+ k\)"),
        (DATA, {"weights": np.ones(3)}, "each of the 600 rows"),
        (DATA, {"mask": np.ones((2, 2))}, r"shape \(5, 5\)"),
        (DATA[0], {}, "a row for each sample"),
        (DATA[:0], {}, "empty"),
        (DATA + np.eye(600, 5), {}, "not binary.*data > threshold"),
        ([[0, 1], [1]], {}, "differ in length"),
        ("table.csv", {}, "read_table"),
        (np.tile(DATA, 5), {"method": "exact"}, "limit is 24.*pseudolikelihood"),
        (np.zeros((2, 30_000), bool), {}, "limit is 20,000.*transpose=True.*data.T"),
        (Enumerated(MODEL).moments(), {"method": "pseudolikelihood"}, "needs samples"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        pf.fit(data, **{"method": "tap"} | options)


def test_moments_of_0_1_data_are_refused():
    with pytest.raises(ValueError, match=r"2 \* means - 1 and 4 \* covariance"):
        pf.Moments(np.full(2, 0.2), 0.16 * np.eye(2))


def test_a_job_too_large_for_memory_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "0.01")
    with pytest.raises(ValueError, match=r"500 spins.*about 0.1 GB.*limit is 0.01 GB"):
        pf.fit(np.tile(DATA, 100), "pseudolikelihood")
