"""Telling a switch which NIC is on its cable."""
