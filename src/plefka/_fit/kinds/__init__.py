"""The model, scores and checks for binary, categorical, ordinal and kinetic data."""
