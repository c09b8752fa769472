"""From data to a model, with all units visible."""
