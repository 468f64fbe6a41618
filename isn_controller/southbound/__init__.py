"""One interface for drivers of switches, and the drivers behind it."""
