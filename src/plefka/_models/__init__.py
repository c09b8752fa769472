"""The general model class, the named model families, clamps and random ensembles."""
