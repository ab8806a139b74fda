"""Adapters to other agent frameworks."""
