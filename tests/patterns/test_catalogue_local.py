"""A small model often ignores the format. Each pattern must still end within its cap."""

from typing import Literal

import pytest

from brain import patterns as p
from brain.models import Local

pytestmark = pytest.mark.local

BRIEF = p.Agent("Answer in one word.")
TEAM = {"poet": BRIEF, "guide": BRIEF}


@pytest.mark.parametrize(
    ("pattern", "most_calls", "endings"),
    [
        (p.Agent(output=Literal["Paris", "Rome"]), 1, {"done"}),
        (p.Critique(BRIEF, BRIEF, max_rounds=1), 2, {"approved", "max_rounds"}),
        (p.Vote(BRIEF), 3, {"done"}),
        (p.Supervisor({"guide": BRIEF}, max_steps=2), 4, {"done", "max_steps"}),
        (p.Swarm(TEAM, max_handoffs=1), 2, {"final", "max_handoffs", "unknown_handoff"}),
        (p.Blackboard(TEAM, BRIEF, max_rounds=1), 2, {"max_rounds"}),
        (p.TreeOfThoughts(breadth=1, depth=1), 2, {"done"}),
    ],
    ids=lambda given: type(given).__name__ if isinstance(given, p.BasePattern) else "",
)
def test_it_ends_within_its_cap_and_says_how(pattern, most_calls, endings):
    model = Local("HuggingFaceTB/SmolLM2-360M-Instruct", seed=1, max_tokens=96, threads=1)
    result = p.Runner(pattern, model=model).run("What is the capital of France?")
    is_cut_short = result.stop_reason in ("max_rounds", "max_handoffs", "unknown_handoff")
    assert result.ok == (bool(result.answer) and not is_cut_short), result.explain()
    assert result.stop_reason in endings
    assert 1 <= result.usage.model_calls <= most_calls
