"""Variable elimination on any tables. It knows no models."""
