"""A workspace's files on this machine: making, resetting and comparing them."""
