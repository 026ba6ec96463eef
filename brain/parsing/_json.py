"""Finding the JSON in a reply."""

import json
from typing import Any

from brain.parsing._text import without_reasoning


def parse_json(text: str) -> Any:
    text = without_reasoning(text)
    start = min((text.index(c) for c in "{[" if c in text), default=0)
    return json.JSONDecoder().raw_decode(text, start)[0]
