"""Reading what a model wrote: JSON, a choice, a score, a plan or a verdict.

Each reader first drops the model's reasoning: `<think>`, `<thinking>`, `<reasoning>`, `[THINK]` and
the like. An unclosed block runs to the end, a closing tag alone drops all before it, and tags
inside a JSON string are kept. A `text` that is not a `str` is a `TypeError`.
"""

# Regular expressions in this package are kept as strings, so that `re` compiles each on first
# use and not on import.

from typing import TYPE_CHECKING

from brain import _lazy

if TYPE_CHECKING:
    from brain.parsing._decision import parse_approval, parse_choice
    from brain.parsing._json import parse_json
    from brain.parsing._plan import parse_plan
    from brain.parsing._score import parse_score
else:  # a program pays only for what it uses
    __getattr__, __dir__ = _lazy(
        __name__,
        {
            "._decision": "parse_approval parse_choice",
            "._json": "parse_json",
            "._plan": "parse_plan",
            "._score": "parse_score",
        },
    )

__all__ = ["parse_approval", "parse_choice", "parse_json", "parse_plan", "parse_score"]
