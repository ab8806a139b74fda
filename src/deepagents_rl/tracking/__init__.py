"""A run's events, sent to W&B and Langfuse. Start at `trackers.py`."""
