"""What all of a host's flows share, whatever their transport."""
