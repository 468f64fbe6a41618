"""The version of both distributions, `isn` and `isn-host`. Their builds read it from here."""

VERSION = "0.2.0"
