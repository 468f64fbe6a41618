"""What the fabric's links are doing now: whether they work, and what else they carry."""
