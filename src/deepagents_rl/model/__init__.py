"""A language model in this process: loading it, its chat format, its memory, and decoding."""
