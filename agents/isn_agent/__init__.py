"""The host sidecar, `isn-agent`, and the client by which ranks reach it."""
