"""The heat bath, annealing schedules, and the Hopfield network."""
