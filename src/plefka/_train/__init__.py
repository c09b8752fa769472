"""Learning with hidden units."""
