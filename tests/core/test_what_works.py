"""Each cell of the manual's table of methods and units, against a sum over all states.

The couplings are weak, so that every approximation is right to second order in them, while an
answer that ignored them would be wrong at first order.
"""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.linalg
from oracles import close
from parts import example, ring_matrix, some_clamp

import plefka as pf

pytestmark = pytest.mark.slow

KEY, SGD = jax.random.key(0), optax.sgd(1.0)
PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
WEAK = 1e-3
SECOND_ORDER = 20 * WEAK**2
CHAIN = WEAK * (np.eye(4, k=1) + np.eye(4, k=-1))
OPERATORS = [  # each with its matrix
    (pf.operators.Dense(WEAK * ring_matrix(4)), WEAK * ring_matrix(4)),
    (pf.operators.Sparse([[0, 1], [2, 1], [2, 3]], WEAK, 4), CHAIN),
    (
        pf.operators.Layered([np.full((1, 2), WEAK), np.full((2, 1), WEAK)]),
        WEAK * np.array([[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 0, 1], [0, 1, 1, 0]]),
    ),
    (pf.operators.LowRank(np.full((1, 4), WEAK**0.5)), WEAK * (1 - np.eye(4))),
    (pf.operators.Convolution([WEAK, 0, WEAK], 4), CHAIN),
]


class Case:
    """One model. Each method checks the function of the library that has its name."""

    def __init__(self, units, operator, matrix, path):
        self.model, self.truth = example(units, matrix, operator)
        self.clamped, self.path = some_clamp(units), path
        self.as_vectors = (lambda x: np.eye(3)[x]) if units == "Categorical" else np.asarray

    def check(self, method):
        if hasattr(self, method):
            return getattr(self, method)()
        free_energy = pf.Plefka(3) if method == "Plefka" else getattr(pf, method)()
        found, exact = pf.solve(self.model, free_energy), self.truth()
        close((found.log_z, found.means), (exact.log_z, exact.means), SECOND_ORDER)

    def weiss(self, **options):
        return pf.solve(self.model, pf.Weiss(), **options)

    def covariance(self):
        close(pf.covariance(self.model, self.weiss()), self.truth().covariance, SECOND_ORDER)

    def response(self):
        push = np.asarray(self.model.fields)
        wanted = np.tensordot(self.truth().covariance, push, push.ndim)
        close(pf.response(self.model, self.weiss(), push), wanted, SECOND_ORDER)

    def stability(self):
        covariance = self.truth().covariance.reshape(self.model.fields.size, -1)
        blocks = np.split(np.arange(len(covariance)), 4)
        independent = scipy.linalg.block_diag(*(covariance[np.ix_(x, x)] for x in blocks))
        ratios = np.linalg.eigvals(np.linalg.pinv(independent, 1e-9) @ covariance).real
        close(pf.stability(self.model, self.weiss()).eigenvalue, 1 / ratios.max(), SECOND_ORDER)

    def minima(self):
        close(pf.minima(self.model, n_starts=1)[0].log_z, self.truth().log_z, SECOND_ORDER)

    def thermodynamics(self):
        found, exact = pf.thermodynamics(self.model, [0.9], pf.Weiss()), self.truth(0.9)
        variance = exact.p @ (exact.log_weights - exact.p @ exact.log_weights) ** 2
        close(found.heat_capacity[0], variance / 0.9**2, 10 * SECOND_ORDER)  # a second derivative

    def log_marginals(self):
        close(np.exp(self.weiss().log_marginals[2]), self.truth().marginal(2), SECOND_ORDER)

    def ground_state(self):
        found, exact = pf.ground_state(self.model, self.weiss()), self.truth()
        close(self.as_vectors(found), exact.states[exact.log_weights.argmax()], 0)

    def clamp(self):
        found = self.weiss(clamp=self.clamped)
        close(found.log_z, self.truth(1.0, self.clamped).log_z, SECOND_ORDER)

    def log_weight(self):
        state = self.clamped[1]
        close(self.model.log_weight(state), self.truth(1.0, (np.ones(4), state)).log_z, 1e-12)

    def train(self):
        """A step moves each visible unit's field by the unit's value less its mean."""
        row = self.clamped[1][: 4 if self.model.fields.ndim == 1 else 2]
        trained = pf.train(self.model, row[None], SGD, key=KEY, steps=1).model
        wanted = self.as_vectors(row) - self.truth().means[: len(row)]
        close((trained.fields - self.model.fields)[: len(row)], wanted, SECOND_ORDER)

    def sample(self):
        drawn = self.as_vectors(pf.sample(self.model, KEY, 2000, n_chains=100))
        close(drawn.mean(axis=0), self.truth().means, 5 * drawn.std(axis=0).max() / 2000**0.5)

    def annealed_importance_sampling(self):
        found = pf.annealed_importance_sampling(self.model, KEY, steps=2)
        close(found.log_z, self.truth().log_z, 5 * float(found.standard_error))

    def save(self):
        pf.io.save(self.path, self.model)
        close(pf.io.load(self.path), self.model, 0)


def cells():
    """Yield the table's cells. The operator changes from column to column, and from row to row.

    The rows that start from a solve with `Weiss` have the same operators, and share that program.
    """
    section = PAGE.split("## What works with what")[1].replace("`", "")
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    head, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    for row, (methods, *answers) in enumerate(rows):
        shift = 1 if re.search("Weiss|covariance|log_marginals|clamp", methods) else row
        for column, (units, answer) in enumerate(zip(head[1:], answers, strict=True)):
            units = "BlumeCapel" if " " in units else units
            operator = OPERATORS[(column + shift) % len(OPERATORS)]
            yield pytest.param(methods, units, operator, answer, id=f"{units}: {methods}")


@pytest.mark.parametrize(("methods", "units", "operator", "answer"), [*cells()])
def test_the_table_is_true(methods, units, operator, answer, tmp_path):
    case = Case(units, *operator, tmp_path / "model")
    for method in methods.split(", "):
        if answer == "yes":
            case.check(method)
        else:
            with pytest.raises(ValueError, match=answer):
                case.check(method)


def test_the_table_has_every_method():
    listed = {name for cell in cells() for name in cell.values[0].split(", ")}
    checks = {name for name in vars(Case) if not name.startswith("_")} - {"check", "weiss"}
    assert listed == checks | {"Weiss", "TAP", "Plefka", "AdaptiveTAP", "Bethe", "Kikuchi", "Exact"}
