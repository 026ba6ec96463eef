"""The agents: patterns that talk to a model in turns, through one shared loop."""
