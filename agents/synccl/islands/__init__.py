"""Vendors' libraries, each behind the `Island` interface."""
