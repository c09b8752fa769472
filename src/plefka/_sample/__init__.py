"""Samplers: the heat bath, annealing, parallel tempering and the Hopfield network."""
