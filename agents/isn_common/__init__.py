"""What both the host side and the controller need. It imports neither."""
