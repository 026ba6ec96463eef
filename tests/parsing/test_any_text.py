"""What holds for every reader, whatever the text."""

import contextlib
import json
import random

import pytest

from brain.parsing import parse_approval, parse_choice, parse_json, parse_plan, parse_score

PIECES = [
    *"{}[]():,\"'\\/#*-.`|%=“”：²٣①★\n\r\t \x00\ud800\U000f0001İ",
    *["<think>", "</think>", "```", "/*", '"""', "1", "0", "10", "1,000", "1e999", "NaN", "true"],
    *["score", " out of ", "0-", "APPROVED", "Step 1", "1. ", "a", "Answer: ", "\\u12", "- "],
    *['{"score":', '{"steps":', '{"approved":', '{"route":', '"a"', "**", "9" * 400],
]


def read_all(text):
    with contextlib.suppress(ValueError):
        json.dumps(parse_json(text), allow_nan=False)
    assert 0 <= parse_score(text) <= 1
    assert parse_choice(text, ["a", "1", "c++"]) in ("a", "1", "c++", None)
    assert all(step.strip() for step in parse_plan(text))
    assert isinstance(parse_approval(text), bool)


def test_random_text_raises_nothing_undocumented():
    chance = random.Random(0)
    for _ in range(3000):
        read_all("".join(chance.choices(PIECES, k=chance.randint(1, 12))))


@pytest.mark.parametrize("key", ["score", "steps", "route", "review", "x"])
@pytest.mark.parametrize("depth", [199, 5000])
def test_deep_nesting_does_not_exhaust_the_stack(key, depth):
    read_all(f'{{"{key}":' * depth + "1" + "}" * depth)
    read_all("[" * depth + '"a"' + "]" * depth)


@pytest.mark.parametrize("parse", [parse_json, parse_score, parse_plan, parse_approval])
def test_a_reply_that_is_not_text_is_refused(parse):
    with pytest.raises(TypeError, match="must be a str, got NoneType"):
        parse(None)
