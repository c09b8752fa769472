"""From cells and sequences as people write them to spins or states. Runs on the host, in NumPy."""
