"""The seven tools, and reading the calls that a model writes."""
