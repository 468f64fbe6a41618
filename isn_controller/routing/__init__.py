"""Base routes, and the health and load of links."""
