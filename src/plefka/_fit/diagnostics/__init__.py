"""How far to trust a finished fit."""
