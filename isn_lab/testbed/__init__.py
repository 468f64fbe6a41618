"""The emulated fabric and the processes that run on it."""
