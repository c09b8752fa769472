"""From cells as people write them to ±1 spins. Runs on the host, in NumPy."""
