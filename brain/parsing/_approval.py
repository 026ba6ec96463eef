"""Reading a reviewer's verdict."""

from brain.parsing._text import without_reasoning


def parse_approval(text: str) -> bool:
    return without_reasoning(text).strip("*. ").lower() in ("approved", "accept", "lgtm")
