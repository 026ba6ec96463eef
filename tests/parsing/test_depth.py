"""How deep JSON may be."""

import json

import pytest

from brain.parsing import parse_json


def nested(depth, core="1"):
    return "[" * depth + core + "]" * depth


@pytest.mark.parametrize("around", ["{}", "Here it is: {}", "```json\n{}\n```"])
@pytest.mark.parametrize("limit", [3, 200, 300])
def test_max_depth_is_the_deepest_that_is_read(around, limit):
    assert parse_json(around.format(nested(limit)), max_depth=limit) == json.loads(nested(limit))
    with pytest.raises(ValueError, match=rf"more than {limit} levels deep \(max_depth\)"):
        parse_json(around.format(nested(limit + 1)), max_depth=limit)


def test_brackets_in_strings_and_side_by_side_are_no_depth():
    value = ["[" * 300, '"' + "{" * 300, "\\", "[" * 300, "", *[[]] * 300]
    assert parse_json(json.dumps(value), max_depth=2) == value


def test_closing_brackets_in_strings_hide_no_depth():
    with pytest.raises(ValueError, match="levels deep"):
        parse_json('["\\\\", "\\"]]", ' * 201 + "1" + "]" * 201)


@pytest.mark.parametrize("wrong", [0, None, True, "9"])
def test_a_wrong_max_depth_is_not_blamed_on_the_reply(wrong):
    with pytest.raises(TypeError, match="max_depth must be"):
        parse_json("[]", max_depth=wrong)
