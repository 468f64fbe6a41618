"""What the lab's ranks do."""
