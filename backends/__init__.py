"""One package for each backend, and the rewrites that they share."""
