"""The two ways to differentiate a solve."""

import equinox as eqx


class Implicit(eqx.Module):
    """The default: differentiate the fixed point itself, at the cost of one linear solve.

    It stores no steps. Where the solve has not converged, derivatives are NaN.
    """


class Unrolled(eqx.Module):
    """Take exactly `max_steps` steps, and differentiate them as if they were a network's layers.

    The derivatives are those of what was computed, converged or not, and reach `init` and the
    rule's own arrays. `tol` decides only the status, and a saddle is reported but not left. Memory
    grows with the steps.
    """
