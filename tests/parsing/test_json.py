"""Finding JSON in a reply. The cases are model-labelled."""

import json

import pytest

from brain.parsing import parse_json

A = {"a": 1}


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"a": 1}',
        'Here:\r\n```JSON\r\n{"a": 1}\r\n```\r\nDone.',
        '```json\n{"a": 1}',
        'As shown in [1, 2] and [3](x), items[0] is [sic] {"a": 1} [4]',
        'In the range [0, 1) we get {"a": 1}',
        'Fill in {name}, or {} if empty: {"a": 1}',
        'Use {"a": <number>}. So: {"a": 1}',
        'For example: {"a": 0}. Mine is {"a": 1}',
        '{"a": 0}\nOops, corrected:\n{"a": 1}',
        'Given {"b": 2}:\n```json\n{"a": 1}\n```',
        '{"a": 1}\n{"a": 2}',
        '{{"a": 1}}',
        '{"a": 1}}',
        '<tool_call>{"a": 1}</tool_call>',
        '- [ ] check\n[INFO] it\'s {"a": 1}',
        '{"a": 0} hmm</think>{"a": 1}',
        '[THINK]{"a": 0}[/THINK]{"a": 1}',
        '{"a": 1}<thinking>or {"a": 2',
        '<|channel|>analysis<|message|>{"a": 0}<|end|><|channel|>final<|message|>{"a": 1}',
    ],
)
def test_the_answer_is_found_among_other_text(text):
    assert parse_json(text) == A


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("{a: 1}", A),
        ("{“a”：1，}", A),
        ('{ // it\'s "}"\n "a": /* ] */ 1 # one\n}', A),
        ('{"a": 1\n "b": "http://x/#y"}', {"a": 1, "b": "http://x/#y"}),
        ("{'a': (1, .5), 2: 'it\\'s \"so\"'}", {"a": [1, 0.5], "2": 'it\'s "so"'}),
        ("{'a': 'it's True'}", {"a": "it's True"}),
        ('{"a": "say "hi" twice"}', {"a": 'say "hi" twice'}),
        ('{"a": "x\ny", "b": "\\d+\\u00e9",}', {"a": "x\ny", "b": "\\d+é"}),
        ('{"a": "“x”，y",}', {"a": "“x”，y"}),
        ("The list is [1, 2].", [1, 2]),
        ("Answer: [3]", [3]),
        ("So: [0.5, 1, 2, 3, 4.5, 6,7,8,]", [0.5, 1, 2, 3, 4.5, 6, 7, 8]),
        ("```json\n42\n```", 42),
        ("null", None),
        ("[]", []),
    ],
)
def test_loose_notation_is_read(text, value):
    assert parse_json(text) == value


@pytest.mark.parametrize("inner", ["<think>x</think>", "<think>", "a </think> [1]"])
def test_reasoning_tags_in_a_string_are_kept(inner):
    assert parse_json(f'<think>"</think>Sure: {{"a": "{inner}"}}') == {"a": inner}


@pytest.mark.parametrize("lead", ["", "See [1]:\n```json\n", 'Example: {"a": 0}\nAnswer: '])
@pytest.mark.parametrize(
    "value", [{"a": {"b": [1, 2]}, "c": 'x "y"} </think> [3]', "d": [A, True]}, [A, [A], "]", 10]]
)
def test_json_cut_off_at_any_point_is_an_error(lead, value):
    whole = json.dumps(value)
    for length in range(1, len(whole)):
        with pytest.raises(ValueError, match="cut off"):
            parse_json(lead + whole[:length])


@pytest.mark.parametrize(
    "text",
    [
        "See [1] for details.",
        "It is known [12].",
        '{"a": oops, "b": {"c": 1}}',
        'See [1, 2]: {"a": oops}',
        '[{"a": 1}, ...]',
        '{"a": [1}}',
        '{"a": 1 2}',
        '{"a": "x"; "b": "y"}',
        '{"code": "d = {"a": "b"}',
        '{"code": "s = {"a"}',
        '{"a": NaN}',
        "[1e999]",
        pytest.param('{"a": ' + "9" * 5000 + "}", id="huge"),
        '<think>{"a": 1}',
    ],
)
def test_nothing_is_guessed(text):
    with pytest.raises(ValueError, match="JSON"):
        parse_json(text)


@pytest.mark.parametrize("lead", ["", "Here: "])
def test_depth_is_limited_to_200(lead):
    assert parse_json(lead + "[" * 200 + "]" * 200)
    for depth in (201, 100_000):
        with pytest.raises(ValueError, match="200 levels"):
            parse_json(lead + "[" * depth + "]" * depth)
