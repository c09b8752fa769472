"""Direct coupling analysis (DCA): contacts and mutation effects from a sequence alignment."""
