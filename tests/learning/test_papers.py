import json

import jax
import numpy as np
import pytest
from matplotlib.image import imread

import plefka as pf
from plefka.papers import _claims, _learning, encoder, parity, symmetry
from plefka.papers._reproduce import Reproduction

pytestmark = pytest.mark.slow


def test_tasks_take_a_size():
    np.testing.assert_array_equal(np.prod(-parity(5).data, axis=1), 1)
    assert encoder(8).mask.shape == (19, 19)
    task = symmetry(10)
    mirrored = task.data[:, -1] > 0
    assert mirrored.sum() == 32
    np.testing.assert_array_equal(task.data[mirrored, :10], task.data[mirrored, 9::-1])
    assert task.weights[mirrored].sum() == pytest.approx(0.5)
    with pytest.raises(ValueError, match="even number"):
        symmetry(5)


def test_learned_means_an_unbroken_streak():
    completed = np.array([[1, 1, 0, 1, 1, 0], [0, 1, 1, 1, 0, 0]], bool)
    assert _learning.has_learned(completed, 3).tolist() == [[False] * 6, [False] * 3 + [True] * 3]


def test_a_verdict_follows_from_the_interval():
    found = _claims.percentage(np.arange(100) < 50)
    np.testing.assert_allclose(found, [50, 40.38, 59.62], atol=0.01)  # Wilson's interval
    verdicts = [
        _claims.about("", "", found, *ends).verdict for ends in [(0, 9), (55, 70), (70, 80)]
    ]
    assert verdicts == ["exceeded", "yes", "no"]
    verdicts = [_claims.below("", "", found, bound).verdict for bound in (30, 50, 70)]
    assert verdicts == ["no", "unclear", "yes"]


@pytest.mark.parametrize(
    ("task", "least", "stochastic"),
    [
        ("xor", 95, 97),
        ("encoder-4-2-4", 65, 18),
        ("encoder-4-3-4", 90, 38),
        pytest.param("symmetry", 85, 20, marks=pytest.mark.optimised),
    ],
)
def test_learning_rates_agree_with_an_independent_c_program(task, least, stochastic):
    def learned(algorithm, count):
        experiment = _learning.experiment(_learning.PROTOCOLS[task], algorithm)
        with jax.enable_x64(False):
            completed = pf.sweep(experiment, n_seeds=count).values
        return (
            100 * _learning.has_learned(completed, _learning.PROTOCOLS[task].streak)[:, -1].mean()
        )

    assert learned("mft", 100) >= least
    assert abs(learned("bm", 48) - stochastic) <= 3 * (stochastic * (100 - stochastic) / 48) ** 0.5


def test_kappen_and_rodriguez_are_reproduced_from_the_seed(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PLEFKA_THREADS", "3")
    arguments = ("reproduce", "kappen-rodriguez", "--experiments", 12, "--out", tmp_path)
    done = command(*arguments, "--json", "--seed", 5)
    results = json.loads(done.out)
    assert done.code == 0
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert (results["seed"], results["versions"]["jax"]) == (5, jax.__version__)
    for scale, weiss in results["kl"]["weiss-lsq"].items():
        kl = {method: values[scale] for method, values in results["kl"].items()}
        assert abs(kl["exact"]) < 1e-6
        assert kl["tap-lsq"] < weiss < kl["independent"]
        assert kl["nmf"] < weiss or float(scale) > 0.5
        assert kl["nmf"] > weiss or float(scale) < 1.5
    assert results["rootless"]["tap-lsq"]["0.1"] == 0 < results["rootless"]["tap-lsq"]["3.0"]
    assert imread(tmp_path / "kappen-rodriguez-1.png").std() > 0
    monkeypatch.setenv("PLEFKA_THREADS", "1")
    assert "TAP beats Weiss" in command(*arguments, "--seed", 5).out
    assert json.loads((tmp_path / "results.json").read_text()) == results


def test_peterson_and_anderson_give_figures_3_to_16(command, tmp_path):
    done = command("reproduce", "peterson-anderson", "--experiments", 2, "--out", tmp_path)
    assert done.code == 0
    assert "[12/12]" in done.err
    assert "95% interval" in done.out
    assert [path.stem[-2:] for path in sorted(tmp_path.glob("*.png"))] == [
        f"{number:02}" for number in range(3, 17)
    ]
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["learned"]) == ["xor", "encoder-4-2-4", "encoder-4-3-4", "symmetry"]
    output = results["validity"]["output"]
    assert output["band"][0][-1] <= output["exact"] <= output["band"][1][-1]


def test_the_open_questions_each_give_a_figure():
    from plefka.plot._kappen_rodriguez import open_questions

    run = Reproduction(0, 2, lambda stage: None)
    run.open_questions()
    answers = run.results["open_questions"]
    assert [name for name, _ in open_questions(answers)] == list(answers)
    by_order = [kl["0.3"] for kl in answers["higher-orders"]["kl"].values()]
    assert by_order[0] > by_order[1] > by_order[3]
    start, *_, end = answers["hidden-units"]["kl_quartiles"]["enumeration"][1]
    assert end < start / 10
