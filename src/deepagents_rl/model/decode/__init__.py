"""Decoding many episodes as one batch."""
