"""The collectives, as messages to send and what to do with those that arrive."""
