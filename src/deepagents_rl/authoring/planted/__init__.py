"""Making tasks by planting bugs in a project."""
