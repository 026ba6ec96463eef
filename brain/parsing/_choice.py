"""Reading which option a reply picks."""

import re
from collections.abc import Iterable

from brain.parsing._text import without_reasoning


def parse_choice(text: str, options: Iterable[str]) -> str | None:
    text = without_reasoning(text)
    found = [o for o in options if re.search(rf"(?i)(?<!\w){re.escape(o)}(?!\w)", text)]
    return found[0] if len(found) == 1 else None
