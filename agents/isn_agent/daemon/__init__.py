"""The agent's process: between the host's flows and the controller."""
