"""`Workflow`: a graph of nodes that share a state, usable wherever a pattern is.

`workflow.py` has the public class and its run. `nodes.py` wraps the user's functions and patterns
as nodes and routes. `graph.py` works out which node leads to which, and when each may run.
"""

from brain.patterns._workflow.nodes import END
from brain.patterns._workflow.workflow import Workflow

__all__ = ["END", "Workflow"]
