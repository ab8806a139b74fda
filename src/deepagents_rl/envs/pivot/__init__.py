"""One turn: the model gives the next action of a recorded conversation. Nothing is executed."""
