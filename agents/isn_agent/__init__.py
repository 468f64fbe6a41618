"""The host sidecar, `isn-agent`, and the client by which a communication library reaches it."""

from isn_agent.client.api import Client, Route

__all__ = ["Client", "Route"]
