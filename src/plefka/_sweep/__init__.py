"""Parameter sweeps: many experiments over seeds and a grid, run in chunks on all devices."""
