"""What Tunery runs on compute nodes. Imports nothing: the supervisor has only the standard library."""
