"""Anything nests in anything."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain.patterns import Budget, PatternResult, Runner, ask_model, current_run
from tests.nestings import nesting
from tests.parts import Ask, Do, boom, echo_model

pytestmark = pytest.mark.parametrize("seed", range(25))


def test_usage_is_the_sum_of_the_leaves(seed):
    replies = []

    def leaf(name):
        return Do(lambda task: replies.append(ask_model(task)) or name, name)

    result = Runner(nesting(seed, leaf)[0], model=echo_model(usd=0.5)).run("go on")
    assert result.ok
    assert result.usage.model_calls == len(replies)
    assert result.usage.tokens == sum(reply.usage.tokens for reply in replies)
    assert result.usage.usd == 0.5 * len(replies)
    for span in result.trace.walk():
        if span.kind == "pattern":
            assert span.usage.tokens == sum(child.usage.tokens for child in span.children)


def test_a_cap_of_n_calls_makes_exactly_n(seed):
    pattern, _ = nesting(seed, lambda name: Ask(2, name))
    needed = Runner(pattern, model=echo_model()).run("x").usage.model_calls
    cap, model = random.Random(seed).randrange(needed), echo_model()
    result = Runner(pattern, model=model, budget=Budget(model_calls=cap)).run("x")
    assert (result.stop_reason, len(model.calls), result.usage.model_calls) == ("budget", cap, cap)


def test_a_failure_at_any_leaf_is_named(seed):
    for bad in nesting(seed, Do)[1]:
        fail = boom if seed % 2 else lambda task: PatternResult(ok=False, error="boom")
        pattern, _ = nesting(seed, lambda name: Do(fail if name == bad else str, name))  # noqa: B023
        result = Runner(pattern).run("x")
        assert (result.ok, result.stop_reason) == (False, "error")
        assert "boom" in result.error
        assert bad in [span.name for span in result.trace.walk() if not span.ok]


def test_one_object_in_16_threads_never_mixes_runs(seed):
    def leaf(name):
        return Do(lambda task: f"{ask_model(task).text[-30:]} {current_run().context}", name)

    runner = Runner(nesting(seed, leaf, depth=2)[0], model=echo_model())
    alone = runner.run("@0@", context="@0@")
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda n: runner.run(f"@{n}@", context=f"@{n}@"), range(16)))
    for n, result in enumerate(results):
        assert set(re.findall(r"@(\d+)@", str(result.to_dict()))) == {str(n)}
        assert result.usage.model_calls == alone.usage.model_calls
