"""The parts of a prompt that several environments share."""
