"""Model selection: choosing a method and its regularisation."""
