"""A state graph that is a pattern like any other."""

from brain.patterns._workflow.routes import END
from brain.patterns._workflow.workflow import Workflow

__all__ = ["END", "Workflow"]
