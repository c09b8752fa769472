"""Model families, their exact sums, and random ensembles."""
