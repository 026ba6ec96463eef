import pickle
from concurrent.futures import ProcessPoolExecutor

import attrs
import pytest

from brain._fingerprint import fingerprint
from brain.errors import ConfigError
from brain.evals import Case, compare, evaluate, run_batch
from brain.patterns import (
    Agent,
    Map,
    PatternChain,
    PatternRouter,
    Runner,
    classify,
    replace,
    settings,
)
from brain.testing import ScriptedModel
from tests.stores.raw import processes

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


RAIN = "Will it rain in Oslo?"


def shown_in_measurement(pattern, task=RAIN):
    """The tasks of the examples that the model last saw."""
    model = ScriptedModel(lambda sent: "music")
    assert not evaluate(pattern, [(task, "weather")], "exact", model=model).failures
    return [message.text for message in model.calls[-1] if message.role == "user"][:-1]


@both
@pytest.mark.parametrize(
    "around",
    [
        lambda inner: inner,
        lambda inner: Runner(PatternChain([inner])),
        lambda inner: PatternChain([lambda task: f"{task}\n\nFeedback: be brief.", inner]),
        lambda inner: Map(inner, split=lambda task: [f"Part 1: {task}"]),
        lambda inner: lambda task: run_batch(inner, [f"Row: {task}"])[0],
    ],
)
def test_a_measured_case_is_shown_the_next_nearest_in_place_of_its_own_example(make, around):
    examples = [*EXAMPLES, (" will it  RAIN\nin oslo ?", "weather")]
    assert shown_in_measurement(around(make(examples=examples, shots=1))) == [EXAMPLES[3]["task"]]


def test_an_example_of_the_case_as_an_earlier_step_rewrote_it_is_left_out():
    inner = agent(examples=[(f"Q: {RAIN}", "weather"), ("Q: Jazz?", "music")])
    assert shown_in_measurement(PatternChain([lambda task: f"Q: {task}", inner])) == ["Q: Jazz?"]


def test_an_example_that_is_only_part_of_the_case_is_kept():
    assert shown_in_measurement(agent(examples=[("Will it rain", "weather")])) == ["Will it rain"]


@attrs.frozen
class Song:
    title: str
    year: int


@pytest.mark.parametrize("own", [Song("Blå", 1), {"year": 1, "title": "Blå"}])
def test_the_example_of_a_typed_case_is_left_out(own):
    pattern = agent(examples=[(own, "music"), (Song("Blå", 2), "music")])
    assert shown_in_measurement(pattern, Song("Blå", 1)) == ['{"title": "Blå", "year": 2}']


def first_example(sent):
    return sent[0].text


def test_only_a_measurement_leaves_out_an_example_and_it_does_so_in_any_process():
    pattern = Agent(examples=EXAMPLES, shots=1, model=ScriptedModel(first_example))
    assert pattern.run(RAIN).answer == run_batch(pattern, [RAIN])[0].answer == RAIN
    with ProcessPoolExecutor(1, mp_context=processes()) as pool:
        table = compare({"a": pattern}, [(RAIN, EXAMPLES[3]["task"])], "exact", executor=pool)
    assert table.reports["a"].scores == [1]


def test_a_measurement_inside_a_run_goes_by_its_own_cases():
    inner = PatternChain([lambda task: f"Q: {task}", agent(examples=EXAMPLES, shots=1)])
    outer = Runner(lambda task: shown_in_measurement(inner)[0])
    assert outer.run(EXAMPLES[3]["task"]).answer == EXAMPLES[3]["task"]


def test_a_scorer_keeps_the_example_that_is_the_answer_it_grades():
    grader = Agent(examples=EXAMPLES, shots=1, model=ScriptedModel(first_example))
    assert evaluate(str, [RAIN], lambda answer, _: grader.run(answer).answer == RAIN).scores == [1]
