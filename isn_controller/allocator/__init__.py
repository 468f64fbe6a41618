"""Paths (ISN-LB) and rates (ISN-CC): arrays in, arrays out."""
