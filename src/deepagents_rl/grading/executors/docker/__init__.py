"""Tests in Docker, as SWE-bench and its relatives run them. Only `specs` works without the `grader` extra."""
