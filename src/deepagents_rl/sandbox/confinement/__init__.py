"""Running a command where it can reach nothing but its workspace."""
