"""The Mininet testbed and the `isn-lab` command. These modules are internal."""
