"""The `isn` command."""
