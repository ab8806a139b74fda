"""From scored groups to a change of the weights."""
