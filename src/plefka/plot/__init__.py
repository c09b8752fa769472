"""Figures of models, fits and their diagnostics.

Each drawing function draws on `ax`, by default matplotlib's current axes, and returns those axes.
"""

from ._branch import branch
from ._contacts import contacts
from ._fit import activity, moments
from ._models import couplings, features
from ._network import layout, network
from ._reliability import centrality, differences, intervals, stability

__all__ = [
    "activity",
    "branch",
    "centrality",
    "contacts",
    "couplings",
    "differences",
    "features",
    "intervals",
    "layout",
    "moments",
    "network",
    "stability",
]
