"""Reading choices. The cases are model-labelled."""

import pytest

from brain.parsing import parse_choice

OPTIONS = ["billing", "tech", "tech_support"]


@pytest.mark.parametrize(
    "text",
    [
        "`BILLING`",
        "**Billing** is the right one, as tech handles bugs.",
        "Tech is for bugs. I would choose billing.",
        "The customer cannot reach billing",
        "类别：billing。",
        "<route>billing</route>",
        "Not tech, but billing.",
        "It isn't a tech problem, it's billing.",
        "I pick billing rather than tech support.",
        "Tech does not fit, so billing.",
        "billing - the tech team has no refunds",
        "Billing, because tech is for bugs.",
        "Options: billing, tech, tech_support\n**Answer:** billing",
        "- billing\n- tech\n\nThe best category is billing.",
        "It may be tech or billing.\r\n\r\nbilling",
        "Answer: tech\nFinal answer: billing",
        '{"reason": "tech", "category": "Billing"}',
        '{"dept": "billing", "why": "tech is wrong here"}',
        '{"result": {"label": "billing"}}',
        '{"billing": true, "tech": false}',
        '["billing"]',
        "<think>tech</think>billing",
    ],
)
def test_the_pick_is_told_from_other_mentions(text):
    assert parse_choice(text, OPTIONS) == "billing"


@pytest.mark.parametrize(
    "text",
    [
        "not billing",
        "Neither billing nor tech.",
        "billing, tech",
        "billing\ntech",
        "billing: money\ntech: bugs",
        "Category: billing or tech",
        "I can't tell if this is about billing.",
        "technical",
        "I would pick billing or tech.",
        '{"route": "sales", "reason": "close to billing"}',
        '{"route": null, "reason": "billing"}',
        '{"route": "tech',
        "Category: other\nReason: vaguely billing",
    ],
)
def test_an_unclear_reply_picks_nothing(text):
    assert parse_choice(text, OPTIONS) is None


@pytest.mark.parametrize(
    ("text", "options", "pick"),
    [
        ("Tech-Support!", OPTIONS, "tech_support"),
        ("Use C++.", ["c", "c++", "c#"], "c++"),
        ("Use C#.", ["c", "c++"], None),
        ("A good pick is B.", ["A", "B"], "B"),
        ("(a)", ["A", "B"], "A"),
        ("Yes, there is no problem.", ["yes", "no"], "yes"),
        ("No, it is not.", ["yes", "no"], "no"),
        ("It is not spam.", ["spam", "not_spam"], "not_spam"),
        ("Take 10.", ["1", "10"], "10"),
        ("这是账单问题", ["账单", "技术"], "账单"),
        ("The US.", ["us", "US"], "US"),
        ("anything", [], None),
        ("", [""], None),
    ],
)
def test_options_may_overlap_or_be_plain_words(text, options, pick):
    assert parse_choice(text, options) == pick


def test_one_text_as_the_options_is_refused():
    with pytest.raises(TypeError, match="list of texts"):
        parse_choice("a", "abc")
