"""Values that commands show in their help, kept apart from the modules that are slow to load."""

DEFAULT_CONTROLLER = "127.0.0.1:50051"
DEFAULT_HEADROOM = 0.005
DEFAULT_LEASE_SECONDS = 3.0
#: SONiC lets 600 expired TTLs a second through, in a queue that other traffic shares.
DEFAULT_PROBE_RATE = 95
MAX_STRIPES = 16
MAX_FLOWS_PER_AGENT = 65_536
DEFAULT_EXPLAIN_SECONDS, MAX_EXPLAIN_SECONDS = 10.0, 60.0
DEFAULT_RECONCILE_SECONDS = 30.0
DEFAULT_SWITCH_TIMEOUT_SECONDS = 30.0
#: In one round of an acceptance test.
MAX_TRANSFERS = 65_536
