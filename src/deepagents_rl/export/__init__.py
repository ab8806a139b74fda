"""A run as other tools take it: predictions, trajectories, a chat dataset or a model."""
