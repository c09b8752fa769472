import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import Enumerated, close, random_model, slope
from scipy.special import log_softmax, softmax

import plefka as pf

N, Q = 4, 3
STATES = np.array(list(itertools.product(range(Q), repeat=N)))
PL = "pseudolikelihood"


def potts(seed, scale=0.5):
    """Couplings and fields in the zero-sum gauge, and the probability of every state."""
    rng, centre = np.random.default_rng(seed), np.eye(Q) - 1 / Q
    w = np.einsum("ab,ibjc,cd->iajd", centre, rng.normal(0, scale, (N, Q, N, Q)), centre)
    w = (w + w.transpose(2, 3, 0, 1)) * (1 - np.eye(N))[:, None, :, None]
    h, x = rng.normal(0, 0.3, (N, Q)) @ centre, np.eye(Q)[STATES]
    return w, h, softmax(np.einsum("ria,iajb,rjb->r", x, w, x) / 2 + np.einsum("ria,ia->r", x, h))


def fit(method, weights, data=STATES, **options):
    return pf.fit(data, method, categorical=True, weights=weights, **options)


@given(st.integers(0, 2**32 - 1))
def test_pseudolikelihood_recovers_a_model_from_its_exact_distribution(seed):
    w, h, p = potts(seed, 0.3)
    found = fit(PL, p)
    assert found.coding == (("0", "1", "2"),) * N
    close((found.model.couplings, found.model.fields), (w, h), 1e-6)


def test_nmf_errs_at_second_order_in_the_couplings():
    def error(scale):
        w, h, p = potts(1, scale)
        model = fit("nmf", p).model
        return np.abs(model.couplings - w).max(), np.abs(model.fields - h).max()

    couplings, fields = np.log2(np.divide(error(0.004), error(0.002)))
    assert 1.8 < couplings < 2.2
    assert fields > 1.8


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("independent", {}),
        ("nmf", {}),
        ("nmf", {"pseudocount": 0.2, "mask": np.add.outer(range(N), range(N)) != 3}),
        (PL, {}),
        (PL, {"pseudocount": 0.1, "l2": 0.05, "mask": np.add.outer(range(N), range(N)) != 3}),
    ],
)
def test_two_states_give_the_ising_fit(method, options):
    spins, sign = Enumerated(random_model(0, N, 1.0)).draw(0, 500), np.array([-1, 1])
    found = fit(method, None, spins, **options).model
    scaled = {name: 4 * x if name == "l2" else x for name, x in options.items()}
    ising = pf.fit(spins, method, **scaled).model
    close(found.couplings, np.einsum("ij,a,b->iajb", ising.couplings, sign, sign), 1e-7)
    close(found.fields, np.outer(ising.fields, sign), 1e-7)


def test_ragged_levels_meet_the_stated_optimum():
    rng = np.random.default_rng(0)
    cells = rng.choice(STATES, 600, p=potts(2)[2]).astype(float)
    cells[:, 0] %= 2
    found = fit(PL, None, pd.DataFrame(cells, columns=list("abcd")), l2=0.02)
    w, h = np.asarray(found.model.couplings), np.asarray(found.model.fields)
    assert (found.coding[0], h[0, 2], np.abs(w[0, 2]).max()) == (("0", "1"), -np.inf, 0)
    x = cells[..., None] == np.arange(Q)
    dw, dh, _ = potts(3)

    def loss(step):
        local = np.einsum("iajb,rjb->ria", w + step * dw, x) + h + step * dh
        return 0.02 / 4 * np.sum((w + step * dw) ** 2) - log_softmax(local, axis=2)[x].sum() / 600

    close(slope(loss, 0.0), 0, 1e-7)


@pytest.mark.parametrize("method", ["independent", "nmf"])
def test_a_level_that_a_column_never_shows_is_ruled_out(method):
    p = potts(0)[2] * (STATES[:, 1] != 0)
    fields = np.asarray(fit(method, p).model.fields)
    assert np.argwhere(~np.isfinite(fields)).tolist() == [[1, 0]]
    assert np.isfinite(fit(method, p, pseudocount=0.1).model.fields).all()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "option"), [("nmf", "pseudocount"), (PL, "l2")])
def test_named_methods_work_under_jit_vmap_and_grad(method, option):
    (w, h, p), other = potts(4), potts(5)[2]

    def size(t):
        model = fit(method, (1 - t) * p + t * other, **{option: t / 2}).model
        return (model.couplings * w).sum() + (model.fields * h).sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(size)))(np.array([0.2, -0.1]))
    close((values[0], slopes[0]), (size(0.2), slope(size, 0.2, 1e-3)), 1e-4)
    assert np.isnan(values[1])


@pytest.mark.slow
def test_auto_couples_only_columns_that_depend_on_each_other():
    w, _, p = potts(6)
    found = fit("auto", np.random.default_rng(0).multinomial(20_000, p))
    assert found.method == PL
    assert "cross-validation" in found.reason
    close(found.model.couplings, w, 0.15)
    assert fit("auto", np.full(len(STATES), 20)).method == "independent"


def test_what_cannot_be_fitted_is_refused():
    for message, data, method, options in [
        ("for binary data", STATES, "tap", {}),
        ("no l1", STATES, PL, {"l1": "ebic"}),
        ("no l2", STATES, "nmf", {"l2": 0.1}),
        ("singular", STATES[:, [0, 1, 2, 2]], "nmf", {}),
        ("limit is 64", np.arange(200).reshape(50, 4), "nmf", {}),
        ("pass the rows", pf.Moments(np.zeros(2), np.eye(2)), "nmf", {}),
        ("needs about", np.arange(40_000).reshape(2, -1) % 64, "nmf", {}),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(method, None, data, **options)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda data: fit("nmf", None, data))(STATES)
    with pytest.raises(ValueError, match="categorical=True"):
        pf.fit(STATES)
    with pytest.warns(UserWarning, match="never seen together in the columns '3' and '4'"):
        fit(PL, (STATES[:, 2] + STATES[:, 3] > 0) * 1.0)
    with pytest.raises(ValueError, match="takes an Ising"):
        pf.bootstrap(fit("nmf", None), STATES)


def test_a_table_of_words_gets_its_header_and_levels(tmp_path):
    labels = ["none", "mild", "severe"], "NFT", ["yes", "no", "maybe"], ["2", "10", "?"]
    rows = [
        [f"p{k}", *(x[s] for x, s in zip(labels, row, strict=True)), f"remark {k}"]
        for k, row in enumerate(STATES)
    ]
    path = tmp_path / "words.csv"
    path.write_text("\n".join(map(",".join, [["id", "pain", "acid", "ok", "dose", "text"], *rows])))
    table = pf.io.read_table(path, categorical=True)
    assert table.names == ("pain", "acid", "ok", "dose")
    assert table.coding == (*(tuple(sorted(x)) for x in labels[:3]), ("2", "10"))
    spelled = [
        [(*x, "?")[s] for x, s in zip(table.coding, row, strict=True)] for row in table.states
    ]
    assert spelled == [row[1:5] for row in rows]
    assert [note.split("'")[1] for note in table.notes[:2]] == ["id", "text"]

    body = "\n".join(",".join(row[1:4]) for row in rows)
    for content, names in (body, ("1", "2", "3")), ("x,y,z\n" + body, ("x", "y", "z")):
        path.write_text(content)
        table = pf.io.read_table(path, categorical=True)
        assert (table.names, len(table.states)) == (names, len(STATES))
    path.write_text(body + "\nmild.,N,no")
    assert "'mild.' in '1'" in pf.io.read_table(path, categorical=True).notes[0]


def test_an_ordered_category_keeps_its_order():
    order = ["low", "medium", "high"]
    frame = pd.DataFrame(STATES, columns=list("abcd"))
    frame["a"] = pd.Categorical.from_codes(STATES[:, 0], order, ordered=True)
    assert fit("nmf", None, frame).coding[0] == tuple(order)


@pytest.mark.slow
def test_the_command_reports_a_potts_fit(command, tmp_path):
    path, edges = tmp_path / "table.csv", tmp_path / "edges.csv"
    out = tmp_path / "model.safetensors"
    rows = np.random.default_rng(0).choice(STATES, 2000, p=potts(7)[2])
    np.savetxt(path, rows, "%d", ",", header="=a,b,c,d", comments="")
    arguments = "fit", path, "--categorical", "--method", "nmf", "--pseudocount", 0.1
    record = json.loads(command(*arguments, "--json", "--edges", edges, "--out", out).out)
    expected = fit("nmf", None, rows, pseudocount=0.1)
    close(np.array(record["couplings"]), expected.model.couplings, 1e-9)
    close(pf.io.load(out), expected.model, 1e-9)
    assert pf.io.load_fit(out).coding == expected.coding
    assert record["held_out"] > record["held_out_independent"]
    frequencies = [np.bincount(column) / len(rows) for column in rows.T]
    close(record["held_out_independent"], sum(p @ np.log(p) for p in frequencies), 0.02)
    norms, written = np.linalg.norm(expected.model.couplings, axis=(1, 3)), pd.read_csv(edges)
    close(written["strength"].to_numpy(), np.sort(norms[np.triu_indices(N, 1)])[::-1], 1e-9)
    assert "'=a" in set(written["source"])
    close(pf.io.to_networkx(expected)["1"]["2"]["weight"], norms[0, 1], 1e-9)
    assert f"{norms.max():.4f}" in command(*arguments).out
    for option in ["--plot", tmp_path / "a.png"], ["--bootstrap", 9], ["--threshold", 1]:
        done = command(*arguments, *option)
        assert (done.code, "binary" in done.err) == (2, True)


def test_the_command_warns_of_categories_as_it_does_of_spins(command, tmp_path):
    frame = pd.DataFrame(STATES[:60], columns=list("abcd")).assign(e=1)
    frame["c"], frame["d"] = frame["c"][:30], frame["d"][30:]
    frame.to_csv(tmp_path / "table.csv", index=False)
    options = "--categorical", "--method", "nmf", "--pseudocount", 0.5, "--no-check", "--json"
    warnings = " ".join(
        json.loads(command("fit", tmp_path / "table.csv", *options).out)["warnings"]
    )
    for words in "couplings: 'e'", "same row: 'c' and 'd'", "60 for 8 levels":
        assert words in warnings


@pytest.mark.slow
def test_the_wenchuan_symptoms_depend_on_each_other(command, shared):
    path = shared("data/tables/wenchuan.csv")
    options = "--categorical", "--method", "nmf", "--pseudocount", 0.5, "--json"
    record = json.loads(command("fit", path, *options).out)
    assert (record["n_samples"], record["n_missing"]) == (362, 22)
    assert record["coding"] == [list("12345")] * 17
    assert record["held_out"] > record["held_out_independent"] + 5
