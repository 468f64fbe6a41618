"""TCP connections: finding, measuring, pacing and moving them."""
