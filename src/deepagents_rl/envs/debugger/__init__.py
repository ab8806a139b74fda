"""Each turn the model states an observation, a hypothesis, its confidence and an action."""
