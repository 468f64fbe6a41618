"""The daemon at scale, driven only by its command line and its API, so any release can be run."""
