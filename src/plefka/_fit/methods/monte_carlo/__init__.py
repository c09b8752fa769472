"""Monte Carlo maximum likelihood (Boltzmann learning), with natural-gradient steps."""
