"""Reading the steps of a plan."""

import re

from brain.parsing._text import without_reasoning


def parse_plan(text: str) -> list[str]:
    lines = without_reasoning(text).splitlines()
    return [re.sub(r"^(?:\d+[.)]|-) ", "", line.strip()) for line in lines if line.strip()]
