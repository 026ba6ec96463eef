import asyncio
import threading

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    ask_human,
    current_run,
    parallel_map,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Ask, Calls, Do, echo_model


def test_items_really_run_at_once_and_come_back_in_order():
    together = threading.Barrier(40, timeout=30)
    assert parallel_map(lambda n: (together.wait(), n)[1], range(40)) == list(range(40))


def test_usage_and_spans_from_threads_are_in_the_outer_result():
    pattern = Do(lambda task: parallel_map(Ask().run, "abc", max_workers=2))
    result = Runner(pattern, model=echo_model()).run("x")
    assert result.usage.model_calls == 3
    assert [span.task for span in result.trace.children[0].children] == ["a", "b", "c"]


def test_all_items_are_tried_and_the_earliest_error_is_raised():
    tried = []
    with pytest.raises(ValueError, match="'b'"):
        parallel_map(lambda text: (tried.append(text), int(text)), "1b2c", max_workers=1)
    assert tried == list("1b2c")


def test_nested_fan_outs_with_few_workers_finish():
    inner = Parallel([str.upper] * 3, max_workers=2)
    assert Parallel([Parallel([inner] * 3, max_workers=2)] * 3, max_workers=2).run("x").ok


def test_run_works_inside_an_event_loop_with_async_tools_and_steps():
    async def whoami(task):
        await asyncio.sleep(0)
        return current_run().context

    model = ScriptedModel([ToolCall("whoami", {"task": ""}), "done"])
    runner = Runner(PatternChain([ReActAgent([whoami]), whoami]), model=model)

    async def notebook_cell():
        return runner.run("x", context="ada")

    result = asyncio.run(notebook_cell())
    assert (result.steps[0].observation, result.answer) == ("ada", "ada")


def test_an_async_step_can_pause_and_gather():
    async def step(task):
        both = await asyncio.gather(Ask().arun("a"), Ask().arun("b"))
        return both[0].answer + both[1].answer + ask_human("Go on?")

    runner = Runner(step, model=echo_model())
    result = runner.resume(runner.run("x"), "!")
    assert (result.answer, result.usage.model_calls) == ("<a><b>!", 2)


def test_ctrl_c_is_not_lost_to_a_bare_except():
    after = Calls()

    def interrupted(task):
        raise KeyboardInterrupt

    def careless(task):
        try:
            Do(interrupted).run(task)
        except BaseException:
            return "fine"

    with pytest.raises(KeyboardInterrupt):
        Parallel([interrupted, str.upper]).run("x")
    assert PatternChain([Do(careless), after.step]).run("x").stop_reason == "cancelled"
    assert after == []


def test_outside_a_run_the_error_says_where_to_call():
    for call in (current_run, lambda: ask_human("Well?")):
        with pytest.raises(ConfigError, match="inside a pattern"):
            call()


def test_a_run_keeps_to_its_threads_however_it_fans_out():
    used = set()

    def leaf(task):
        used.add(threading.active_count())
        return task

    before = threading.active_count()
    wide = Parallel([Parallel([Parallel([leaf] * 8)] * 8)] * 8)
    result = Runner(wide, max_threads=3).run("x")
    assert result.answer.count("## leaf") == 512
    assert max(used) <= before + 2 * 3  # one that has given its place up may still be ending
