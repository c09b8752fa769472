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
    """Draw a branch of solutions from `continuation`, solid where stable and dashed where not.

    A dot marks each critical point, where the stability changes. Its position is interpolated
    between the neighbouring points of the branch.

    Args:
        branch: A result of `continuation`. It cannot be a batch.
        values: The quantity to draw against the parameter, with an entry for each point of the
            branch, such as `branch.log_z`. The default is the average of the units' means, or for
            vector units the average of their first entries.
        ax: The axes to draw on. By default, matplotlib's current axes.
        **style: Options for matplotlib's `plot`, such as `color` and `label`.

    Returns:
        The axes that were drawn on.
    """
    check_instance(branch, Branch, "branch", "plefka.continuation(family, start, stop)")
    if branch.count.ndim:
        raise ValueError(
            "branch is a batch of branches. Draw one at a time, such as jax.tree.map(lambda x: "
            "x[0], branch)."
        )
    if not (count := int(branch.count)):
        raise ValueError("branch has no points to draw. See branch.status for the reason.")
    means = np.asarray(branch.means)
    heights = np.atleast_3d(means)[..., 0].mean(axis=1) if values is None else np.asarray(values)
    if heights.shape != branch.parameters.shape:
        raise ValueError(
            f"values has shape {heights.shape}, but needs shape {branch.parameters.shape}, with "
            "an entry for each point of the branch."
        )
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
