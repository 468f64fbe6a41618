"""The controller's decisions: intents, leases, plans and desired tables, with no I/O."""
