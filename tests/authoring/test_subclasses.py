"""Unusual subclasses are read, copied and assigned to without harm."""

import copy
import pickle
from collections import Counter, defaultdict, deque
from unittest import mock

import pydantic
import pytest

from brain.patterns import Agent, BasePattern, PatternResult, replace, settings


class Echo(BasePattern):
    def run(self, task, **kwargs):
        return PatternResult(task)


class Holder(Echo):
    def __init__(self, held):
        self.held = held


def test_an_argument_is_not_altered_twice():
    class Waiting(Echo):
        def __init__(self, wait):
            self.wait = wait * 60

    class Polite(Agent):
        def __init__(self, instructions):
            super().__init__(f"Be kind. {instructions}")

    waiting, polite = Waiting(1), Polite("Help.")
    with mock.patch.object(waiting, "wait", 5):
        assert waiting.wait == 5
    waiting.wait += 1
    polite.instructions += " Now."
    for carry in (lambda x: x, lambda x: replace(x, {}), lambda x: replace(copy.deepcopy(x), {})):
        assert (carry(waiting).wait, carry(polite).instructions) == (61, "Be kind. Help. Now.")
    assert replace(waiting, {"wait": 2}).wait == 120


class Minutes(Echo):
    def __init__(self, wait, api_key=None):
        self.wait, self.api_key, self.helper = wait * 60, api_key, Agent()


class Outer(Echo):
    def __init__(self):
        self.inner = Minutes(0)


CARRIERS = [
    lambda x: replace(x, {}),
    lambda x: replace(replace(x, {"name": "n"} if hasattr(x, "name") else {}), {}),
    lambda x: replace(copy.copy(x), {}),
    lambda x: replace(pickle.loads(pickle.dumps(x)), {}),
    lambda x: eval(str(x)),
]


@pytest.mark.parametrize("carry", CARRIERS)
@pytest.mark.parametrize("first", [0, 1])
def test_an_assigned_value_is_kept_as_it_is_whatever_the_constructor_makes_of_one(first, carry):
    pattern, outer = Minutes(first), Outer()
    pattern.wait = outer.inner.wait = 2
    assert (pattern.wait, settings(pattern)["wait"]) == (2, 2)
    assert (carry(pattern).wait, carry(outer).inner.wait) == (2, 2)
    assert replace(pattern, {"wait": 3}).wait == 180
    assert carry(replace(outer, {"inner.wait": 3})).inner.wait == 180


def test_a_change_reaches_into_a_part_that_was_assigned_further_down():
    outer = Outer()
    outer.inner.helper = helper = Agent("Old.", name="mine")
    changed = replace(outer, {"inner.helper.instructions": "New."}).inner.helper
    assert (changed.name, changed.instructions) == ("mine", "New.")
    assert replace(outer, {}).inner.helper is not helper


def test_an_assigned_key_is_not_printed():
    pattern = Minutes(1)
    pattern.api_key = "hush"
    assert "hush" not in str(pattern) + str(settings(pattern))


def test_a_copy_has_what_was_assigned_where_the_constructor_is_a_mixins():
    class Sized:
        def __init__(self, size):
            self.size = size * 2

    class Both(Sized, Echo):
        pass

    pattern = Both(1)
    assert replace(pattern, {}).size == 2
    pattern.size = 5
    assert replace(pattern, {}).size == 5


def test_an_assignment_keeps_every_kind_of_container():
    class Gathering(Echo):
        def __init__(self, limit=1):
            self.limit, self.seen, self.counts, self.log = limit, set(), Counter(), {"runs": []}

    pattern = Gathering()
    pattern.seen.add("a"), pattern.counts.update("a"), pattern.log["runs"].append("a")
    pattern.limit = 2
    assert (pattern.seen, pattern.counts, pattern.log) == ({"a"}, {"a": 1}, {"runs": ["a"]})


def test_a_constructor_is_not_called_again_without_its_arguments():
    class Client(Echo):
        def __init__(self, api_key, words=(), limit=1):
            self.header, self.known, self.limit = f"Bearer {api_key}", list(words), limit

    copied, drained = copy.deepcopy(Client("abc")), Client("abc", iter("xy"))
    copied.limit = drained.limit = 2
    assert (copied.header, copied.limit, drained.known) == ("Bearer abc", 2, ["x", "y"])


def test_a_copy_has_what_was_assigned_to_a_property_or_a_keyword():
    class Guarded(Holder):
        held = property(lambda self: self._value, lambda self, v: setattr(self, "_value", v))

    class Forwarding(Agent):
        def __init__(self, **options):
            super().__init__(**options)

    guarded, forwarding = Guarded(1), Forwarding(instructions="Old.")
    guarded.held, forwarding.instructions = 2, "New."
    assert (replace(guarded, {}).held, replace(forwarding, {}).instructions) == (2, "New.")
    assert (
        eval(str(forwarding), {"Forwarding": Forwarding, "replace": replace}).instructions == "New."
    )
    assert (settings(guarded)["held"], replace(guarded, {"held": 3}).held) == (2, 3)


def test_a_later_base_sees_assignments():
    class Doubling:
        def __setattr__(self, name, value):
            super().__setattr__(name, value * 2)

    pattern = type("Both", (Holder, Doubling), {})(1)
    pattern.other = 2
    assert pattern.other == 4


def test_a_pydantic_model_has_settings():
    class Modelled(pydantic.BaseModel, Echo):
        limit: int = 1

    assert settings(replace(Modelled(limit=2), {"limit": "3"})) == {"limit": 3}


def test_a_decorator_may_hide_the_constructors_parameters():
    class Hidden(Echo):
        def __init__(*args, **kwargs):
            args[0].held = args[1]

    assert replace(Hidden(1), {}).held == 1


def test_a_copy_keeps_the_kind_of_a_container():
    assert replace(Holder(defaultdict(list, a=Agent())), {}).held["b"] == []
    assert replace(Holder(deque([Agent()], 3)), {}).held.maxlen == 3


@pytest.mark.parametrize(
    "held",
    ["https://hush@example.com/x", "host=db password=hush", {"api_key": b"hush"}, {"pwd": "hush"}],
)
def test_more_kinds_of_secret_are_starred(held):
    assert "hush" not in str(Holder(held))


def test_a_port_is_no_password():
    assert "'http://example.com:80/?to=***'" in str(Holder("http://example.com:80/?to=a@b.example"))


def test_a_private_child_is_still_a_setting_after_an_assignment():
    class Checked(Agent):
        def __init__(self, limit):
            super().__init__()
            self.limit, self._checker = limit, Agent("Check.")

    pattern = Checked(1)
    pattern.limit = 2
    assert settings(pattern)["_checker.instructions"] == "Check."


def test_a_mixins_constructor_is_given_all_its_arguments_again():
    class Speaking:
        def __init__(self, language, **options):
            super().__init__(f"Speak {language}.", **options)

    class Speaker(Speaking, Agent):
        pass

    speaker = Speaker("German", name="speaker")
    assert str(speaker) == "Speaker('German', name='speaker')"
    french = replace(speaker, {"language": "French"})
    assert (french.instructions, french.name) == ("Speak French.", "speaker")


def test_an_assignment_calls_no_constructor():
    class Job(BasePattern):
        def __init__(self, limit, child):
            self.limit, self.child, self.id = limit, child, object()

        def run(self, task, **kwargs):
            return self.child.run(task)

    job = Job(1, Agent())
    before, job.limit = job.id, 2
    assert (job.id, str(job)) == (before, "replace(Job(1, child=Agent()), {'self.limit': 2})")
