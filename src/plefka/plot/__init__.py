"""Pictures. Each function draws on `ax`, by default matplotlib's current axes, and returns them."""

from ._branch import branch
from ._contacts import contacts
from ._fit import activity, moments
from ._models import couplings, features, network

__all__ = ["activity", "branch", "contacts", "couplings", "features", "moments", "network"]
