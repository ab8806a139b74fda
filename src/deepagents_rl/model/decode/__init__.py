"""Decoding many episodes as one batch, while their tools run on other threads. Start at `engine.py`."""
