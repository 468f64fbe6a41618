"""`isn status` and `isn explain`: conclusions from the controller's state and agents' evidence."""
