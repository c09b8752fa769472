"""Many experiments at once: over seeds and a grid, in chunks, on every device."""
