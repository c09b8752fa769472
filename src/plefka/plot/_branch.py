"""A bifurcation diagram."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.axes import Axes

from .._landscape.continuation import Branch
from .._support.checks import check_instance
from ._canvas import or_current


def branch(
    branch: Branch, values: ArrayLike | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw a curve from `continuation`: solid where it is stable, and dashed where it is not.

    A dot marks each critical point, which is interpolated between the curve's points.

    Args:
        branch: One result of `continuation`.
        values: What to draw against the parameter, with an entry for each row of the branch, such
            as `branch.log_z`. By default it is the average of the units' means; for vector units,
            of their first entries.
        ax: The axes to draw on.
        **style: Options for matplotlib's `plot`, such as `color` and `label`.
    """
    check_instance(branch, Branch, "branch", "plefka.continuation(family, start, stop)")
    if branch.count.ndim:
        raise ValueError(
            "branch is a batch. Draw one member: jax.tree.map(lambda x: x[0], branch)."
        )
    if not (count := int(branch.count)):
        raise ValueError("branch has no points. Its status says why.")
    means = np.asarray(branch.means)
    heights = np.atleast_3d(means)[..., 0].mean(axis=1) if values is None else np.asarray(values)
    if heights.shape != branch.parameters.shape:
        raise ValueError(f"values has shape {heights.shape}. Pass {branch.parameters.shape}.")
    points, lowest = (
        np.c_[branch.parameters, heights][:count],
        np.asarray(branch.eigenvalues)[:count],
    )
    is_stable = lowest >= 0
    after = 1 + np.flatnonzero(np.diff(is_stable))
    fractions = (lowest[after - 1] / (lowest[after - 1] - lowest[after]))[:, None]
    critical = (1 - fractions) * points[after - 1] + fractions * points[after]

    axes, label = or_current(ax), style.pop("label", None)
    parts = zip(np.split(points, after), is_stable[np.r_[0, after]], strict=True)
    for i, (part, stable) in enumerate(parts):
        joined = np.r_[critical[max(i - 1, 0) : i], part, critical[i : i + 1]]
        options = {"linestyle": "-" if stable else "--", "label": None if i else label} | style
        style["color"] = axes.plot(*joined.T, **options)[0].get_color()
    axes.plot(*critical.T, "o", color=style["color"], markersize=5)
    axes.set(xlabel="parameter", ylabel="average of the means" if values is None else "")
    return axes
