"""The `isn` command, and the tools behind it. None of them runs inside the daemon."""
