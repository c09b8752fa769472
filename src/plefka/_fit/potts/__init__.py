"""From categorical data to a Potts model."""
