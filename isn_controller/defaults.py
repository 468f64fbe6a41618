"""Values that commands show in their help, kept apart from the modules that are slow to load."""

DEFAULT_CONTROLLER = "127.0.0.1:50051"
DEFAULT_HEADROOM = 0.005
DEFAULT_LEASE_SECONDS = 3.0
MAX_STRIPES = 16
DEFAULT_EXPLAIN_SECONDS, MAX_EXPLAIN_SECONDS = 10.0, 60.0
DEFAULT_RECONCILE_SECONDS = 30.0
DEFAULT_SWITCH_TIMEOUT_SECONDS = 30.0
#: In one round of an acceptance test.
MAX_TRANSFERS = 65_536
