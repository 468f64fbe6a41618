"""The OpenFlow 1.3 edge, on os-ken."""
