"""The two ways to differentiate a solve."""

import equinox as eqx


class Implicit(eqx.Module):
    """Implicit differentiation of the fixed point, which is the default `adjoint` of `solve`.

    A derivative costs one linear solve, and the solver's steps are not stored. If the solve has not
    converged, derivatives are NaN.
    """


class Unrolled(eqx.Module):
    """Differentiation through the solver's steps, as if they were the layers of a network.

    With `adjoint=Unrolled()`, `solve` takes exactly `max_steps` steps, and memory grows with their
    number. The derivatives are those of the computed result, whether or not it has converged. You
    can also differentiate with respect to `init` and the arrays of the update rule. `tol` affects
    only the status. If the solver stops at a saddle point, it reports that and does not try to
    escape.
    """
