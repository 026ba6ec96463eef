"""Reading plans. The cases are model-labelled."""

import pytest

from brain.parsing import parse_plan


@pytest.mark.parametrize(
    "text",
    [
        "# Plan\r\n\r\n1. Find it\r\n\r\n2. Use it\r\nHope that helps!",
        "**Step 1:** Find it\n**Step 2**: Use it",
        "### Step 1\nFind it\n\n### Step 2\nUse it",
        "- **Step 1: Find it**\n- **Step 2: Use it**",
        "**1. Find it**\n2. **Use it**",
        "1. Step 1: Find it\n2. Step 2: Use it",
        "１．Find it\n2、Use it",
        'Tools: ["search"]\n1. Find it\n2. Use it',
        "1. Find\nit\n2. Use it",
        "[1] Find it\n[2] Use it",
        "a) Find it\nb) Use it",
        "- [ ] Find it\n- [x] Use it",
        "• Find it\n• Use it",
        "Plan: 1. Find it 2. Use it",
        "  1. Find it\n  2. Use it",
        "Here:\n  - Find it\n  - Use it",
        "```\n1. Find it\n2. Use it\n```\nThat is all.\n\nBye.",
        "Assumptions:\n- It exists\n\nSteps:\n- Find it\n- Use it\n\n**Notes:**\n- Be quick",
        "1. Guess\n\nRevised plan:\n1. Find it\n2. Use it",
        "Sure! Here is a plan:\nFind it\nUse it\nLet me know.",
        "| # | Step |\n|---|---|\n| 1 | Find it |\n| 2 | Use it |",
        "<plan>\n1. Find it\n2. Use it\n3.\n</plan>",
        "<think>1. Guess</think>1. Find it\n2. Use it",
        "Plan: ['1. Find it', '2. Use it']",
        '{"plan": {"steps": [{"step": 1, "action": "Find it"}, {"description": "Use it"}]}}',
        '{"goal": "x", "todo_list": ["Find it", "", null, "Use it"]}',
        '{"step_1": "Find it", "step_2": "Use it"}',
        '{"plan": "1. Find it\\n2. Use it"}',
    ],
)
def test_steps_are_read_from_any_kind_of_list(text):
    assert parse_plan(text) == ["Find it", "Use it"]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("1. Look\n   - here\n   - there\n2. Tell", ["Look: here; there", "Tell"]),
        ("1. Look:\n- here\n2. Tell", ["Look: here", "Tell"]),
        ("1. Look in\nOslo\n2. Tell", ["Look in Oslo", "Tell"]),
        ("- Look\n  1. here\n- Tell", ["Look: here", "Tell"]),
        ("1. Look\n1.1 Here\n2. Tell", ["Look: Here", "Tell"]),
        ('1. Sort ["b", "a"]\n2. Take 2**3 and 4**2', ['Sort ["b", "a"]', "Take 2**3 and 4**2"]),
        ("1. Run\n```\n- x\n```\n2. Tell", ["Run\n- x", "Tell"]),
        ("2.5 cups go in\n-5 is added", ["2.5 cups go in", "-5 is added"]),
    ],
)
def test_details_stay_with_their_step(text, steps):
    assert parse_plan(text) == steps


@pytest.mark.parametrize(
    "text", ['{"steps": ["Find it", "Use', '{"steps": []}', "[]", "I cannot plan this.", "Plan:"]
)
def test_an_absent_or_cut_off_plan_has_no_steps(text):
    assert parse_plan(text) == []
