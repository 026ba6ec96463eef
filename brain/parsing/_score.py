"""Reading a score."""

import re
from typing import overload

from brain.parsing._text import without_reasoning


@overload
def parse_score(text: str, default: float = 0.0) -> float: ...
@overload
def parse_score(text: str, default: None) -> float | None: ...
def parse_score(text: str, default: float | None = 0.0) -> float | None:
    found = re.search(r"(?i)(?:score\W*?|^)(\d*\.?\d+)", without_reasoning(text))
    if not found:
        return default
    value = float(found[1])
    return min(1.0, value if value <= 1 else value / 10 if value <= 10 else value / 100)
