"""Whoever writes the turns: a model in this process, a server, or a script."""
