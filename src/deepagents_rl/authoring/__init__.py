"""Checking tasks, and making new ones from a repository."""
