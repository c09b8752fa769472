"""Pictures. Each function draws on `ax`, by default matplotlib's current axes, and returns them."""

from ._contacts import contacts
from ._fit import moments
from ._models import couplings, features, network

__all__ = ["contacts", "couplings", "features", "moments", "network"]
