"""Declared settings: assigning one is checked, and works, as passing it does."""

import copy
import dataclasses
import inspect
import random
from dataclasses import KW_ONLY

import attrs
import pytest

from brain import patterns as p
from brain.authoring import DeclaredPattern, checks, declared, setting
from brain.errors import ConfigError
from brain.patterns import Agent, PatternResult, Runner, replace, settings
from tests.authoring.test_settings import another, sent
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern, look_up

BUILT_IN = [name for name in [*AGENTS, *COMBINATORS] if name != "Chat"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_assigning_any_setting_gives_what_passing_it_gives(name):
    rng = random.Random(name)
    for key, value in settings(every_pattern(name)).items():
        if "." in key or (name, key) == ("PlanExecute", "tools"):
            continue
        new, pattern = another(key, value, rng), every_pattern(name)
        passed = replace(pattern, {key: new})
        setattr(pattern, key, new)
        assert str(pattern) == str(passed) == str(replace(pattern, {})), key


@pytest.mark.parametrize(
    ("pattern", "name", "value", "message"),
    [
        (p.Loop(str), "max_iterations", 0, "at least 1"),
        (p.Loop(str), "body", [], "needs a body"),
        (p.Loop(str), "model", 3, "model= takes"),
        (p.Critique(str, [str, str], quorum=2), "critic", str, "only 1 critics"),
        (p.Vote(str, key=str), "score", len, "only one of them"),
        (p.Swarm({"a": str, "b": str}, "b"), "agents", {"a": str, "c": str}, "start is 'b'"),
        (p.PlanExecute(executor=str), "tools", [look_up], "default executor"),
        (p.Supervisor({"look_up": str}), "tools", [look_up], "both named"),
    ],
)
def test_a_refused_assignment_changes_nothing(pattern, name, value, message):
    before, code = dict(vars(pattern)), str(pattern)
    with pytest.raises(ConfigError, match=message):
        setattr(pattern, name, value)
    assert (vars(pattern), str(pattern)) == (before, code)


def test_a_default_follows_the_setting_that_it_depends_on():
    parallel, vote = p.Parallel([str.upper]), p.Vote([str.upper])
    parallel.branches, vote.voters = [str.upper, lambda task: 1 / 0], str.lower
    assert not parallel.run("x").ok
    assert vote.run("X").metadata["votes"] == {"x": 2}


def test_a_default_executor_gets_assigned_tools_and_else_keeps_its_changes():
    plan = replace(p.PlanExecute(tools=[str.upper]), {"executor.instructions": "Be loud."})
    plan.max_steps = 3
    assert settings(replace(plan, {}))["executor.instructions"] == "Be loud."
    with pytest.raises(ConfigError, match="has changes of its own"):
        plan.tools = [look_up]
    plan = p.PlanExecute(tools=[str.upper])
    plan.tools = [look_up]
    assert Runner(replace(plan, {}), model=Obliging()).run("x").usage.tool_calls == 2


def test_a_sub_supervisor_follows_an_assigned_setting():
    supervisor = p.Supervisor({"team": {"a": Agent()}})
    supervisor.prompt = "Lead on. {instructions}"
    spans = Runner(supervisor, model=Obliging()).run("x").children[0].trace.walk()
    assert any(m.text == "Lead on." for span in spans for m in span.messages)


def test_that_loses_no_worker_and_no_change_to_one():
    supervisor = p.Supervisor({"team": {"a": Agent()}})
    before = copy.copy(supervisor)
    supervisor.workers[0].target.instructions = "Lead."
    supervisor.workers.append(p.Child(("extra", str.upper)))
    supervisor.max_steps = 3
    for each in (supervisor, replace(supervisor, {})):
        leader, extra = each.workers
        assert (leader.target.instructions, leader.target.max_steps) == ("Lead.", 3)
        assert extra.name == "extra"
    assert before.workers[0].target.max_steps == 8


def test_a_chat_that_is_given_the_store_that_it_has_keeps_its_conversations():
    chat = p.Chat(str.upper)
    chat.run("Hi", conversation="c")
    chat.store = None
    assert len(chat.conversation("c").messages) == 2


def test_a_new_default_for_a_bases_setting_keeps_its_check_and_its_place():
    @declared
    class Twice(p.Loop):
        name = "twice"
        max_iterations: int = 2

    result = Twice(lambda text: text + "!").run("x")
    assert (result.answer, result.trace.name) == ("x!!", "twice")
    assert [*inspect.signature(Twice).parameters] == [*inspect.signature(p.Loop).parameters]
    with pytest.raises(ConfigError, match="max_iterations must be at least 1"):
        Twice(str, max_iterations=0)


def test_a_class_that_is_only_half_declared_says_what_it_lacks():
    class Forgetful(Agent):
        marks: int = setting(checks.whole_number, default=1)

    for _ in range(2):
        with pytest.raises(ConfigError, match="put @declared above"):
            Forgetful()
    with pytest.raises(ConfigError, match="must subclass DeclaredPattern"):
        declared(type("Plain", (p.BasePattern,), {}))


def test_a_copy_of_a_copy_converts_no_field_again():
    @attrs.define
    class Waits(p.BasePattern):
        seconds: int = attrs.field(converter=lambda minutes: minutes * 60)

        def run(self, task, **kwargs):
            return PatternResult(task)

    copied = copy.deepcopy(Waits(2))
    assert (replace(copied, {}).seconds, replace(copied, {"seconds": 3}).seconds) == (120, 180)


def test_a_subclass_is_copied_with_settings_that_only_fit_together():
    class Flow(p.Workflow):
        def __init__(self):
            super().__init__()

    flow = Flow()
    flow.node(name="both")(lambda input, more: input + more)
    assert replace(flow, {}).run("a", more="b").answer == "ab"


def test_a_subclass_may_have_its_name_and_model_on_the_class():
    class Named(Agent):
        name, model = property(lambda self: "mine"), Obliging()

    assert Named().run("x").trace.name == "mine"


@declared
class Loud(Agent):
    _: KW_ONLY
    marks: int = setting(checks.whole_number, default=1)

    def run(self, task, **kwargs):
        return super().run(task + "!" * self.marks)


def test_a_subclass_may_declare_more_settings():
    pattern = Loud("Help.", marks=2)
    pattern.marks, pattern.repair_prompt = 3, "Again: {error}"
    copied = replace(pattern, {"instructions": "Aid."})
    assert (sent(copied), copied.repair_prompt.template) == ("Aid. x!!!", "Again: {error}")
    with pytest.raises(ConfigError, match="shots must be"):
        pattern.shots = -1


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, attrs.define])
def test_a_class_with_fields_of_its_own_may_call_the_constructor_of_a_built_in(decorate):
    @decorate
    class Translator(Agent):
        language: str

        def __post_init__(self):
            Agent.__init__(self, f"Into {self.language}.")

        __attrs_post_init__ = __post_init__

    assert sent(replace(Translator("German"), {"language": "French"})) == "Into French. x"


def test_a_pattern_of_ones_own_is_declared_as_a_built_in_is():
    @declared
    class Repeat(DeclaredPattern):
        times: int = setting(checks.whole_number)
        _: KW_ONLY
        gap: str = ""

        def run(self, task, **kwargs):
            return PatternResult(self.gap.join([task] * self.times))

    pattern = Repeat(2, name="echo")
    pattern.times = 3
    assert list(inspect.signature(Repeat).parameters) == ["times", "gap", "name", "model"]
    assert (str(pattern), pattern.run("x").answer) == ("Repeat(3, name='echo')", "xxx")
