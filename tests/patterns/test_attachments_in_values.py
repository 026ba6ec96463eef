"""An attachment inside a record, a dict or a list is shown to the model."""

import dataclasses
import threading
import types
from typing import Any

import attrs
import msgspec
import pydantic
import pytest

from brain import patterns as p
from brain.authoring import as_task, to_text
from brain.errors import WrongTypeError
from brain.patterns import HITL, Agent, PatternChain, PatternResult, Runner, ask_model
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Do
from tests.patterns.test_attachments import OTHER, SHOT, seen


@dataclasses.dataclass
class Claim:
    photo: Any
    note: Any = "A dent"


@attrs.frozen
class AttrsClaim:
    photo: p.Attachment


class StructClaim(msgspec.Struct):
    photo: p.Attachment


class ModelClaim(pydantic.BaseModel, arbitrary_types_allowed=True):
    photo: p.Attachment
    private: p.Attachment = pydantic.Field(OTHER, exclude=True)


RECORDS = [Claim(SHOT), AttrsClaim(SHOT), StructClaim(SHOT), ModelClaim(photo=SHOT)]
RECORDS += [Claim({"sides": [(SHOT,), {SHOT}]}), [Claim(SHOT)], ["See", Claim(SHOT)]]
VALUES = [*RECORDS, {"photo": SHOT}, [[SHOT]]]


def runner(pattern, **options):
    return Runner(pattern, model=ScriptedModel(lambda messages: "Seen"), **options)


def shown(pattern, task="Go"):
    return seen(runner(pattern).run(task).raise_for_error())


def giving(value):
    def fetch(task: str) -> Claim | dict | list:
        return value

    return fetch


@pytest.mark.parametrize("task", RECORDS)
def test_in_a_task_or_a_prompt(task):
    assert shown(PatternChain([Agent(), Agent()]), task) == [[SHOT], []]
    assert shown(Do(lambda _: ask_model(["Look", Claim(task)]).text)) == [[SHOT]]


@pytest.mark.parametrize("prompt", [{"photo": SHOT}, ["Look", {"photo": SHOT}], Claim(SHOT)])
def test_what_is_no_prompt_is_refused(prompt):
    with pytest.raises(WrongTypeError):
        ask_model(prompt, model=ScriptedModel([]))


@pytest.mark.parametrize("value", [*VALUES, types.SimpleNamespace(photo=SHOT)])
@pytest.mark.parametrize(
    ("agent", "call"),
    [(p.ReActAgent, ToolCall("fetch", {"task": "x"})), (p.CodeAgent, "```python\nfetch('x')\n```")],
)
def test_in_a_tools_result(value, agent, call):
    assert seen(agent([giving(value)], model=ScriptedModel([call, "Seen"])).run("Go")) == [
        [],
        [SHOT],
    ]


def test_files_come_in_order_and_the_json_names_each():
    value = {"before": OTHER, "after": Claim(SHOT)}
    value["itself"] = value
    text = p.tool(giving(value)).invoke({"task": "x"})
    assert text.attachments == (OTHER, SHOT) and '"photo": {"name": "shot.png"' in text
    assert p.tool(giving([Claim(SHOT), OTHER])).invoke({"task": "x"}).attachments == (SHOT, OTHER)


@pytest.mark.parametrize("value", [*VALUES, Claim(SHOT, threading.Lock())])
def test_in_a_steps_result_across_a_pause(value, tmp_path):
    chain = PatternChain([giving(value), HITL(), Agent(), Agent()])
    paused = runner(chain, store=tmp_path / "runs.db").run("Go")
    done = runner(chain, store=tmp_path / "runs.db").resume(paused.run_id, "approve")
    assert seen(done.raise_for_error()) == [[SHOT], []]


def test_in_a_task_across_a_pause(store):
    chain = PatternChain([HITL(), Agent()])
    paused = runner(chain, store=store).run(Claim(SHOT))
    assert seen(runner(chain, store=store).resume(paused.run_id, "approve")) == [[SHOT]]


def test_the_next_function_still_gets_the_value():
    def note(claim: Claim) -> str:
        return f"{claim.note} {claim.photo == SHOT}"

    assert PatternChain([giving(Claim(SHOT)), note]).run("Go").answer == "A dent True"


def test_in_the_value_of_any_patterns_result():
    own = Do(lambda task: PatternResult(to_text(Claim(SHOT)), value=Claim(SHOT)))
    assert shown(PatternChain([Agent(), own, Agent()]), ["Go", OTHER]) == [[OTHER], [SHOT]]
    both = p.Parallel([giving(Claim(SHOT)), giving(Claim(OTHER))])
    assert shown(PatternChain([both, Agent()])) == [[SHOT, OTHER]]


def test_in_results_that_a_model_combines():
    assert shown(p.Map(giving(Claim(SHOT)), str.split, Agent())) == [[SHOT]]
    assert shown(p.Parallel([giving(Claim(SHOT)), giving(Claim(OTHER))], Agent())) == [
        [SHOT, OTHER]
    ]


def test_each_part_of_a_map_has_its_own():
    def split(claim: Claim) -> list[Claim]:
        return claim.photo

    guide = p.Attachment("https://example.com/guide.pdf")
    task = [Claim([Claim(SHOT), Claim(OTHER), Claim(None)]), guide]
    each = p.Map(Agent(), split)
    assert shown(each, task) == [[SHOT, guide], [OTHER, guide], [guide]]
    assert shown(PatternChain([giving(task[0]), each])) == [[SHOT], [OTHER], []]


def without_photo(claim: Claim) -> Claim:
    return dataclasses.replace(claim, photo=None)


def note_of(claim: Claim) -> str:
    return claim.note


@pytest.mark.parametrize("drop", [without_photo, note_of])
def test_a_step_that_drops_the_field_drops_the_file(drop, store):
    assert shown(PatternChain([drop, Agent()]), [Claim(SHOT), OTHER]) == [[OTHER]]
    chain = PatternChain([giving(Claim(SHOT)), drop, HITL(), Agent()])
    paused = runner(chain, store=store).run("Go")
    assert seen(runner(chain, store=store).resume(paused.run_id, "approve")) == [[]]


@pytest.mark.parametrize("drop", [without_photo, note_of])
def test_later_turns_do_not_bring_a_dropped_file_back(drop):
    model = ScriptedModel(["Seen"] * 2)
    chat = p.Chat(PatternChain([drop, Agent(model=model)]))
    for photo in SHOT, OTHER:
        chat.run(Claim(photo), conversation="ada")
    assert [message.attachments for message in model.calls[1]] == [(), (), ()]


def test_a_node_that_drops_the_field_drops_the_file():
    flow = p.Workflow()

    @flow.node
    def note(input: Claim) -> str:
        return input.note

    flow.add_node("look", Agent(), input="note")
    flow.add_edge("note", "look")
    assert shown(flow, Claim(SHOT)) == [[]]


def test_a_text_that_does_not_name_the_file_goes_without_it():
    assert shown(Do(lambda _: Agent().run("A dent")), Claim(SHOT)) == [[]]
    assert shown(Do(lambda _: ask_model("A dent").text), Claim(SHOT)) == [[]]
    assert shown(Do(lambda task: ask_model(f"Judge {task}").text), Claim(SHOT)) == [[SHOT]]


def test_files_follow_a_value_that_a_step_rearranges():
    def swap(claim: Claim) -> Claim:
        return Claim(claim.note, claim.photo)

    assert shown(PatternChain([swap, Agent()]), Claim(SHOT, OTHER)) == [[OTHER, SHOT]]


def test_a_hash_fetches_no_file_that_a_guard_withheld():
    refused = p.Guard(giving(Claim(SHOT)), after=lambda result: False)
    naming = to_text(Claim(SHOT))
    assert shown(p.Fallback([refused, Agent()]), naming) == [[]]
    assert shown(PatternChain([p.Fallback([refused, lambda _: naming]), Agent()])) == [[]]


def test_in_a_workflows_state():
    flow = p.Workflow()

    @flow.node
    def claim():
        return Claim(SHOT)

    flow.add_node("look", Agent(), input="claim")
    flow.add_edge("claim", "look")
    assert shown(flow) == [[SHOT]]


def test_a_child_that_is_given_just_some_has_no_others():
    assert shown(Do(lambda _: Agent().run(as_task(Claim(SHOT), [])))) == [[]]


def test_a_models_code_still_gets_the_data_around_it():
    model = ScriptedModel(["```python\nprint(fetch('x')['note'])\n```", "Seen"])
    assert (
        p.CodeAgent([giving(Claim(SHOT))], model=model).run("Go").steps[0].observation == "A dent"
    )


@pytest.mark.parametrize(
    ("value", "change", "files"),
    [
        (Claim(SHOT), lambda text: "Withheld", []),
        (Claim(SHOT), lambda text: text.replace("dent", "***"), [SHOT]),
        (["A dent", SHOT], lambda text: "Withheld", []),
        (["A dent", SHOT], lambda text: f"<data>{text}</data>", [SHOT]),
    ],
)
def test_a_hook_that_gives_other_text_withholds_the_file(value, change, files):
    model = ScriptedModel([ToolCall("fetch", {"task": "x"}), "Seen"])
    agent = p.ReActAgent([giving(value)], model=model)
    hooked = Runner(agent, around_tool=lambda call, proceed: change(proceed(call)))
    assert seen(hooked.run("Go")) == [[], files]


class Narrow(Agent):
    def run(self, task, **kwargs):
        return super().run("A dent", **kwargs)


@pytest.mark.parametrize("pattern", [Narrow(), Do(lambda _: ask_model("A dent").text)])
def test_a_patterns_own_text_goes_without_the_file_in_every_turn(pattern):
    model = ScriptedModel(["Seen"] * 2)
    chat = Runner(p.Chat(pattern), model=model)
    for photo in SHOT, OTHER:
        chat.run(Claim(photo), conversation="ada")
    assert [message.attachments for message in model.calls[1]] == [(), (), ()]
