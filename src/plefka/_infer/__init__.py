"""Methods made of many solves, or of solves and samples."""
