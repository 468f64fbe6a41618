"""`isn place`: which hosts a job should have, and in what order."""
