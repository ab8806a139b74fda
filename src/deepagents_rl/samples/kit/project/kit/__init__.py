"""Small everyday functions."""
