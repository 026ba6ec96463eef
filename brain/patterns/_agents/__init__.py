"""The agents: patterns that talk to a model. `loop.py` has the one loop that they all run."""
