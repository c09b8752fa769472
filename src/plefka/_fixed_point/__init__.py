"""Fixed points x = F(x): the one loop, its update rules and the implicit derivative."""
