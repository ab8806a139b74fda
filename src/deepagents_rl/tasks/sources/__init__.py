"""A task's pristine files, from a folder, a git repository or a source release."""
