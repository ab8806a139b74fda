"""A run's checkpoints and state on the Hugging Face Hub."""
