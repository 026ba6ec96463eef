"""Preparing a reply to be read."""

import re


def without_reasoning(text: str) -> str:
    return re.sub(r"(?s)<think>.*?(?:</think>|\Z)", "", text).strip()
