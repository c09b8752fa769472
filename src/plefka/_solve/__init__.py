"""The `solve` function, its `Solution`, and linear response and stability at a solution."""
