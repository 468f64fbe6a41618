"""`--http`: a read-only page, metrics and health checks."""
