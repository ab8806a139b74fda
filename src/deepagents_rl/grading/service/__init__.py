"""The home grader's HTTP service. `protocol`, `outline` and `connection` need only the base install."""
