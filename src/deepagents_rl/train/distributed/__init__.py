"""Training with a process for each device."""
