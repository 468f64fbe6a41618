"""What a job sends in a step: written by hand, or derived from what it was seen to do."""
