"""Belief propagation for any units with a list of states, which are treated as categories."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._fixed_point.linear import Operator
from ..._fixed_point.problem import Point
from ..._models.model import AbstractModel
from ...units._base import Hint
from ...units._categorical import Categorical
from ...units._clamp import NEVER, Clamp
from ...units._table import StateTable
from ..equations import Beliefs, hessian_from_covariance
from .categories import CategoryMessages


class StateMessages(CategoryMessages):
    """Belief propagation with one category per state. The means are averages over the states."""

    original: AbstractModel  # the model whose states are the categories of `model`
    table: StateTable
    original_clamp: Clamp
    hessian_is_smooth: ClassVar[bool] = True

    @classmethod
    def of(cls, model: AbstractModel, clamp: Clamp) -> "StateMessages":
        table, graph = model.state_table("Bethe").within(clamp), model.as_graph()
        never, logits = table.log_weights <= NEVER / 2, table.logits(model.fields)
        categories = model.replace(
            units=Categorical(logits.shape[1]),
            operator=graph.with_edge_couplings(graph.edge_tables(table)),
            fields=jnp.where(never, 0, logits),
        )
        return cls(categories, Clamp(never, jnp.zeros_like(logits)), model, table, clamp)

    def start(self, means: Array | None) -> Array:
        if means is None:
            return super().start(None)
        return super().start(jax.nn.softmax(self.table.logits(self._fields_for(means)), axis=1))

    def evaluate(self, x: Array) -> Point:
        point = super().evaluate(x)
        return point._replace(output=self.original_clamp.impose(self.table.average(point.output)))

    def beliefs(self, x: Array) -> Beliefs:
        return Beliefs(self._fields_for(self.evaluate(x).output), self._local(x))

    def covariance(self, x: Array) -> Array:
        def averaged(matrix: Array) -> Array:
            means = self.table.average(matrix.reshape(*self.table.log_weights.shape, -1))
            return self.original_clamp.for_columns().free(means).reshape(-1, means.shape[-1]).T

        return averaged(averaged(super().covariance(x))).reshape(2 * self.original.fields.shape)

    def hessian(self, x: Array) -> Operator:
        local = self.beliefs(x).local_fields
        return hessian_from_covariance(
            self.original, self.original_clamp, local, self.covariance(x)
        )

    def _fields_for(self, means: Array) -> Array:
        hint = Hint(self.original_clamp.mask)
        return self.original.units.fields_for(means, self.original.beta, hint)
