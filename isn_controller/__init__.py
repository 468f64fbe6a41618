"""The ISN controller and the `isn` command. These modules are internal."""
