"""The Bethe free energy and its tree-reweighted relative, solved by belief propagation."""
