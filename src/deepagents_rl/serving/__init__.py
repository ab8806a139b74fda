"""Offering an environment to other trainers by the OpenEnv protocol."""
