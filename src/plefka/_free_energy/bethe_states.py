"""Belief propagation between units with any list of states, as categories."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._fixed_point.linear import Operator
from .._fixed_point.problem import Point
from .._models.system import System
from ..units import Categorical
from ..units._base import law_of
from ..units._clamp import NEVER, Clamp
from ..units._law import Law
from ..units._table import Table
from .beliefs import Beliefs
from .bethe_categories import CategoryMessages
from .equations import hessian_from_covariance


class StateMessages(CategoryMessages):
    """Each state is a category, and the means are averages over their probabilities."""

    law: Law
    table: Table
    held: Clamp  # of the means
    hessian_is_smooth: ClassVar[bool] = True

    @classmethod
    def of(cls, system: System, clamp: Clamp) -> "StateMessages":
        table, graph = system.law.listed("Bethe").within(clamp), system.graph
        blocks = graph.arc_tables(table)
        never, logits = table.log_weights <= NEVER / 2, table.logits(system.fields)
        law = law_of(Categorical(logits.shape[1]), logits.shape, logits.dtype)
        categories = System(
            law, graph.with_arcs(blocks), jnp.where(never, 0, logits), system.offset
        )
        ruled_out = Clamp(never, jnp.zeros_like(logits))
        return cls(categories, ruled_out, system.law.around(clamp.mask), table, clamp)

    @staticmethod
    def interaction(system: System, m: Array) -> Array:
        raise ValueError(
            f"For {type(system.law.units).__name__} units, Bethe's G is a function of all the "
            "marginals, and not of the means alone. Use solve, whose log_z is -G at its minimum."
        )

    def start(self, means: Array | None) -> Array:
        if means is None:
            return super().start(None)
        return super().start(jax.nn.softmax(self.table.logits(self.law.fields_of(means)), axis=1))

    def evaluate(self, x: Array) -> Point:
        point = super().evaluate(x)
        return point._replace(output=self.held.impose(self.table.average(point.output)))

    def beliefs(self, x: Array) -> Beliefs:
        return Beliefs(self.law.fields_of(self.evaluate(x).output), self._local(x))

    def covariance(self, x: Array) -> Array:
        def averaged(matrix: Array) -> Array:
            means = self.table.average(matrix.reshape(*self.table.log_weights.shape, -1))
            return self.held.for_columns().free(means).reshape(-1, means.shape[-1]).T

        return averaged(averaged(super().covariance(x))).reshape(2 * self.law.shape)

    def hessian(self, x: Array) -> Operator:
        local = self.beliefs(x).local_fields
        return hessian_from_covariance(self.law, self.held, local, self.covariance(x))
