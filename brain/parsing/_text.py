"""Preparing a reply to be read, by removing its reasoning, markup and unusual punctuation."""

from __future__ import annotations

import re

END_LENGTH = 20_000

_NAME = r"(?:\w{1,10}:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
_OPEN = (
    rf"<{_NAME}(?: [^<>]{{0,80}})?>|\[think\]|◁think▷|<\|begin_of_thought\|>"
    r"|<\|channel\|>analysis"
)
_CLOSE = rf"</{_NAME}>|\[/think\]|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>"
_DOUBLE = r'"[^"\\]*+(?:\\.[^"\\]*+)*+'
_SINGLE = r"'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+"
# A JSON string (whole, or a value that the reply breaks off in), or a short code span.
_QUOTED = (
    rf"""[{{\[,:]\s*+(?:{_DOUBLE}"|{_SINGLE}')(?=\s*+(?:[,:}}\]]|//|\Z))"""
    rf'|(?<="):\s*+{_DOUBLE}\\?\Z|`<[^`\n]{{1,40}}>`'
)
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "“”„‘’−–\u00a0\u202f\u3000。\r", '"""\'\'--   .\n', "\u200b\ufeff\ufe0f"
)


def without_reasoning(text: str) -> str:
    """The reply without its `<think>` blocks and the like, or the space around it.

    A block that is never closed runs to the end. A closing tag alone closes a block that the
    chat template opened, so all before it goes.
    """
    if not isinstance(text, str):
        raise TypeError(f"A reply to parse must be a str, got {type(text).__name__}.")
    text = text.removeprefix("\ufeff")
    if not re.search(f"(?i){_OPEN}|{_CLOSE}", text):
        return text.strip()
    marks = re.compile(f"(?is)(?P<open>{_OPEN})|(?P<close>{_CLOSE})|{_QUOTED}")
    closing = re.compile(f"(?i){_CLOSE}")
    kept: list[str] = []
    start = at = 0
    while mark := marks.search(text, at):
        at = mark.end()
        if mark["open"]:
            kept.append(text[start : mark.start()])
            end = closing.search(text, at)
            start = at = end.end() if end else len(text)
        elif mark["close"]:
            kept, start = [], at
    return "".join([*kept, text[start:]]).strip()


def prose(text: str) -> str:
    """Bare lines of words: no emphasis, headings or fences, and `<tag>x</tag>` as `tag: x`."""
    # ASCII for full-width and typographic characters. NFKC is quadratic on combining marks.
    text = text.replace("\r\n", "\n").translate(_PLAIN)
    text = re.sub(r"(?m)^[ \t]*+(?:```[\w-]*+[ \t]*+$|#++ )", "", text)
    text = re.sub(r"<\|\w{1,20}\|>|</\w{1,20}>|<br ?/?>", "\n", text)
    text = re.sub(r"<(?:b|i|p|em|strong)>|\\(?:boxed|text|textbf)\b|\\[()\[\]]|\\(?=%)", "", text)
    text = re.sub(r"<(\w{1,20})>(?=\s*+[^\s>])", r"\n\1: ", text)
    text = re.sub(r"(?m)^([ \t]*+)\* ", r"\1- ", text)
    text = re.sub(r"[*`]|(?<!\w)_++|(?<!_)_++(?!\w)", "", text)
    return "\n".join(" ".join(words) for line in text.split("\n") if (words := line.split()))


def head_and_tail(text: str) -> str:
    """The start and the end of a very long reply, which is where a conclusion stands."""
    if len(text) <= 2 * END_LENGTH:
        return text
    # The cuts fall between words, as half a number or a word would read as another.
    head = re.sub(r"^\S*+", "", text[:END_LENGTH][::-1])[::-1]
    tail = re.sub(r"^\S*+", "", text[-END_LENGTH:])
    return f"{head}etc\netc{tail}"


def key_name(key: str) -> str:
    """One spelling for `finalScore`, `Final Score` and `final_score`."""
    return re.sub(r"[\W_]+", "", key).lower()
