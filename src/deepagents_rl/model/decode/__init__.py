"""Decoding many episodes as one batch, while their tools run on other threads.

A `Sequence` is one episode. The `Scheduler` says which sequences get a token next, and the `ModelRunner` computes it.
"""
