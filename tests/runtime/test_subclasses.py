"""Any way of writing a subclass joins the run."""

import copy
import dataclasses
import functools
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import attrs
import pytest

from brain.errors import ConfigError
from brain.patterns import BasePattern, PatternChain, PatternResult, Runner
from tests.parts import Ask, Do, boom, echo_model


class Plain(BasePattern):
    def run(self, task, *, suffix="", **kwargs):
        """Shout."""
        return PatternResult(answer=task.upper() + suffix)


@attrs.define
class Slotted(Plain):
    mark: str = "!"

    def run(self, task, **kwargs):
        return PatternResult(answer=super().run(task).answer + self.mark)


@attrs.frozen
class Frozen(Plain):
    name: str = "Frozen"


@dataclasses.dataclass(frozen=True, slots=True)
class Data(Plain):
    name: str
    size: int


class Mixin:
    def run(self, task, **kwargs):
        return super().run(task.strip(), **kwargs)


class Mixed(Mixin, Plain):
    pass


def logged(method):
    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        return method(self, *args, **kwargs)

    return wrapper


class Decorated(BasePattern):
    @logged
    def run(self, task):
        return PatternResult(answer=task.upper())


class Countdown(BasePattern):
    def run(self, task, **kwargs):
        return PatternResult("end") if task == "0" else self.run(str(int(task) - 1))


ALL = [Plain(), Slotted(), Frozen(), Data("Data", 1), Mixed(), Decorated()]


@pytest.mark.parametrize("pattern", ALL, ids=lambda pattern: type(pattern).__name__)
@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_each_kind_of_class_is_one_span(pattern, clone):
    for run in (clone(pattern).run, clone(pattern.run)):
        result = run("hi")
        assert result.answer.startswith("HI")
        assert [span.name for span in result.trace.walk()] == [type(pattern).__name__]


def test_recursion_is_a_span_for_each_call():
    assert [span.task for span in Countdown().run("2").trace.walk()] == ["2", "1", "0"]


def test_nesting_stops_at_64():
    assert Countdown().run("63").answer == "end"
    with pytest.raises(ConfigError, match="more than 64 deep"):
        Runner(Countdown()).run("-1")


def test_run_looks_like_the_method():
    assert list(inspect.signature(Plain().run).parameters) == ["task", "suffix", "kwargs"]
    assert (Plain().run.__doc__, Plain().run.__name__) == ("Shout.", "run")
    assert Plain().run(task="a", suffix="?").answer == "A?"


@pytest.mark.parametrize("target", [lambda pattern: pattern, type])
def test_run_can_be_patched(target):
    pattern = Plain()
    with mock.patch.object(target(pattern), "run", return_value=PatternResult("fake")):
        assert PatternChain([pattern]).run("x", suffix="?").answer == "fake"
        pattern.run.assert_called_once_with("x", suffix="?")
    assert pattern.run("x").answer == "X"


def test_a_subclass_that_raises_raises_when_called_directly():
    with pytest.raises(RuntimeError, match="boom"):
        Do(boom).run("x")


def test_a_shared_result_object_is_never_changed():
    shared = PatternResult("same")
    first = PatternChain([Do(lambda task: shared)]).run("x")
    first.children[0].metadata["seen"] = True
    assert (shared.run_id, shared.metadata) == ("", {})


def test_children_given_to_a_thread_pool_stay_in_the_run():
    def fan_out(task):
        with ThreadPoolExecutor(4) as pool:
            return len(list(pool.map(Ask().run, "abcd")))

    result = Runner(Do(fan_out), model=echo_model()).run("x")
    assert result.usage.model_calls == 4
    assert sorted(child.answer for child in result.children[0].children)[0] == "<a>"


def test_kwargs_reach_each_child_that_takes_them():
    seen = {}

    class Probe(BasePattern):
        def run(self, task, **kwargs):
            seen.update(kwargs)
            return PatternResult(task)

    options = {"suffix": "?", "round": 7, "key": [], "handover": 1}
    assert PatternChain([Decorated(), Probe(), Plain()]).run("a", **options).answer == "A?"
    assert seen == options


def test_a_subclass_of_the_result_keeps_its_type_and_fields():
    @attrs.define
    class Rated(PatternResult):
        stars: int = 0

    result = Do(lambda task: Rated("good", stars=5)).run("x")
    assert (type(result), result.stars, result.trace.answer) == (Rated, 5, "good")


def test_the_nesting_limit_can_be_moved():
    assert Runner(Countdown(), max_depth=200).run("199").answer == "end"
    with pytest.raises(ConfigError, match=r"more than 3 deep.*max_depth"):
        Runner(Countdown(), max_depth=3).run("3")
