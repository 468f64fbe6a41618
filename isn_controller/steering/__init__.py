"""Steering: finding the source port that the switches' own hash sends down a planned path."""
