"""The `darl` command."""
