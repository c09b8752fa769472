"""The Bethe and tree-reweighted free energies, which are solved by belief propagation."""
