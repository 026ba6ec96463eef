import pickle

import attrs
import pytest

from brain._fingerprint.walk import fingerprint
from brain.errors import ConfigError
from brain.evals import Case
from brain.patterns import Agent, PatternRouter, Runner, classify, replace, settings
from brain.testing import ScriptedModel

LABELS = {"music": "songs", "weather": "forecasts"}
EXAMPLES = [
    Case("Play some jazz", ["music", "songs"]),
    ("Will it rain in Oslo?", "weather"),
    {"question": "明天北京会下雪吗", "answer": "weather"},
    {"task": "Play the Oslo concert", "expected": "music"},
]


@attrs.frozen
class Invoice:
    total: int


def sent(pattern, task, reply="music"):
    model = ScriptedModel([reply])
    Runner(pattern, model=model).run(task)
    return "\n".join(message.text for message in model.calls[0].messages)


def agent(**options):
    return Agent("Route.", **options)


def router(**options):
    return PatternRouter(dict.fromkeys(LABELS, str.upper), classify(LABELS, **options))


both = pytest.mark.parametrize("make", [agent, router])


@both
def test_the_nearest_examples_are_shown_and_the_nearest_is_last(make):
    pattern = make(examples=iter(EXAMPLES), shots=2)
    text = sent(pattern, "Is it raining in Oslo now?")
    assert text.index("Oslo concert") < text.index("Will it rain") and "jazz" not in text
    assert "明天北京" in sent(pattern, "北京下雪了")
    unrelated = sent(pattern, "xyzzy")
    assert "jazz" in unrelated and "Will it rain" in unrelated and "concert" not in unrelated
    assert sent(make(examples=EXAMPLES, shots=0), "jazz") == sent(make(), "jazz")


@both
def test_examples_are_printed_pickled_and_fingerprinted(make):
    pattern = make(examples=EXAMPLES, shots=1)
    before, text = fingerprint(pattern), sent(pattern, "jazz, please")
    for copy in eval(str(pattern)), pickle.loads(pickle.dumps(pattern)), replace(pattern, {}):
        assert sent(copy, "jazz, please") == text
    assert fingerprint(pattern) == before
    others = make(), make(examples=EXAMPLES), make(examples=EXAMPLES[1:], shots=1)
    assert len({before, *map(fingerprint, others)}) == 4


def test_examples_are_a_setting():
    changed = replace(agent(), {"examples": EXAMPLES, "shots": 1})
    assert settings(changed)["examples"] == EXAMPLES
    assert "Play some jazz" in sent(changed, "jazz")
    changed.examples = [("Bebop or jazz", "music")]
    assert "Bebop" in sent(changed, "jazz")


def test_values_are_shown_as_json_and_one_of_several_right_answers():
    assert '{"total": 3}' in sent(agent(examples=[("Pay 3", Invoice(3))]), "Pay")
    primes = [Case("Two primes", [2, 3])]
    assert "[2, 3]" in sent(agent(examples=primes, output=list[int]), "primes", "[5]")
    assert "3" not in sent(agent(examples=primes, output=int), "primes", "5")


@both
@pytest.mark.parametrize("examples", ["a.csv", {"a": "b"}, ["text"], [Case("x")], [{"a": 1}]])
def test_what_is_no_example_is_refused(make, examples):
    with pytest.raises(ConfigError, match="examples"):
        make(examples=examples)


def test_an_examples_answer_must_be_a_label():
    with pytest.raises(ConfigError, match=r"examples\[0\] is 'sport'"):
        classify(LABELS, examples=[("Who won?", "sport")])


def test_classify_with_examples_keeps_its_own_prompt_and_works_outside_a_run():
    model = ScriptedModel(["music"])
    route = classify(LABELS, model, prompt="{options}\nSort: {task}", examples=EXAMPLES, shots=1)
    assert route("jazz") == "music"
    example, answer, task = (message.text for message in model.calls[0])
    assert example.endswith("Sort: Play some jazz") and task.endswith("Sort: jazz")
    assert answer == '{"value": "music"}'
