"""The model-labelled replies of replies.jsonl, which cover all five readers."""

import json
from pathlib import Path

import pytest

from brain import parsing

LINES = Path(__file__).with_name("replies.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("case", [json.loads(x) for x in LINES], ids=lambda case: case["kind"])
def test_reply_is_read_as_labelled(case):
    parse = getattr(parsing, f"parse_{case['kind']}")
    extra = {"score": [None], "choice": [case.get("options")]}.get(case["kind"], [])
    if case.get("error"):
        with pytest.raises(ValueError, match="JSON"):
            parse(case["text"])
    else:
        assert parse(case["text"], *extra) == case["expect"]
