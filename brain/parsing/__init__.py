"""Reading what a model wrote: JSON, a choice, a score, a plan or a verdict."""

# Regular expressions in this package are kept as strings, so that `re` compiles each on first
# use and not on import.

from brain.parsing._approval import parse_approval
from brain.parsing._choice import parse_choice
from brain.parsing._json import parse_json
from brain.parsing._plan import parse_plan
from brain.parsing._score import parse_score

__all__ = ["parse_approval", "parse_choice", "parse_json", "parse_plan", "parse_score"]
