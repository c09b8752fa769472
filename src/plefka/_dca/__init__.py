"""Direct coupling analysis: from an alignment or its Potts model to contacts and mutations."""
