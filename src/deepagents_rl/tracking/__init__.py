"""Events, and the places that they go: run folder, W&B, Langfuse and the Hub."""
