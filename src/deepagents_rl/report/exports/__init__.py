"""A run's episodes in the formats of other tools."""
