"""The default solver."""

from collections.abc import Callable

from jaxtyping import Array

from .conjugate import Conjugate
from .damped import Damped
from .driver import AbstractSolver, Outcome, Plan, settle
from .plain import PlainThenAnderson
from .problem import AbstractProblem


class Automatic(AbstractSolver):
    """The default solver: cheap steps while they gain quickly, and then safeguarded ones.

    The cheap steps are those of `Lagged`. The safeguarded steps are nonlinear conjugate gradients
    on the free energy, or under `Bethe` those of `Anderson`. If a solve without `init` stops
    outside the validity of Plefka's expansion, it starts once more from the solution under `Weiss`.
    Under `Unrolled` this solver is `Damped()`.
    """

    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        if plan.unrolled is not None:
            return Damped()._run(problem, at_temperature, x, plan)
        rule = Conjugate() if problem.has_objective else PlainThenAnderson()
        return settle(rule, problem, x, plan, may_restart=plan.is_cold)
