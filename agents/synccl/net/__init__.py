"""Connections between ranks: finding them, moving data over them, and noticing their end."""
