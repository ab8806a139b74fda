"""Statistics over episodes, and which scores may be compared."""
