"""The home grader's HTTP service. `protocol` and `outline`, which the client uses too, need only the base install."""
