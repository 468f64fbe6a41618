"""Explaining RoCE jobs, from their queue pairs' paths and sequence numbers, and from probes."""
