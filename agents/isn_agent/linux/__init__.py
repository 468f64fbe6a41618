"""What the kernel knows of routes, NICs and processes."""
