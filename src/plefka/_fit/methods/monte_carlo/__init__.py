"""Maximum likelihood by tempered chains and natural-gradient steps (Boltzmann learning)."""
