"""Training Boltzmann machines that have hidden units."""
