"""Keeping records across restarts, and choosing the controller that leads."""
