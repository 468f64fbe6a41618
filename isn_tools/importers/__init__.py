"""Topologies from other tools' files."""
