"""Reading a tree's settings, and copying it with changes."""

import copy
import dataclasses
import pickle
import random
import threading
from unittest import mock

import attrs
import pytest

from brain import patterns as p
from brain.authoring import Child, Prompt, StepLog
from brain.errors import ConfigError
from brain.memory import Conversation, SemanticMemory
from brain.patterns import Agent, BasePattern, PatternResult, Runner, replace, settings
from brain.testing import ScriptedModel
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern, look_up, only
from tests.parts import echo_model


def always(*arguments):
    return True


def nested():
    long = p.PatternChain([Agent("Read."), Agent("Shorten.", name="shorten")])
    return p.Loop([p.PatternRouter({"long": long, "only": long}, route_fn=only)])


def sent(pattern, task="x"):
    """All that a run sends to its model."""
    model = echo_model()
    Runner(pattern, model=model).run(task)
    return " ".join(message.text for call in model.calls for message in call)


OTHERS = {
    "accept": always,
    "after": always,
    "agree": 2,
    "before": always,
    "budget": p.Budget(model_calls=99),
    "cache": "unused.db",
    "tags": {"a": "b"},
    "context_tokens": 50_000,
    "cutoff": 0.5,
    "default": "only",
    "edges": [("work", p.END)],
    "entries": [],
    "examples": [("2 + 2?", "4")],
    "expires": 60,
    "remind": (5, always),
    "invariants": [always],
    "lessons": SemanticMemory(),
    "memory": Conversation(),
    "model": "local",
    "node_options": {"work": {"timeout": 60}},
    "on_violation": "warn",
    "output": str,
    "preamble": [p.Message("system", "Be brief.")],
    "reducers": {"log": "append"},
    "routes": [{"after": "work", "choose": only, "to": {"only": p.END}}],
    "start": "second",
    "store": "unused.db",
    "threshold": 0.5,
    "tools": [look_up],
    **dict.fromkeys(["min_ok", "quorum"], 1),
    **dict.fromkeys(
        ["n", "max_tokens", "max_workers", "max_concurrency", "max_depth", "max_threads"], 7
    ),
}


def another(path, value, rng):
    name = path.rpartition(".")[2]
    if (name, value) == ("default", "reject"):  # a decision, and not a router's label
        return "approve"
    if callable(value) or (value is None and name not in OTHERS and name != "name"):
        return always
    if name in OTHERS:
        return OTHERS[name]
    if isinstance(value, bool):
        return not value
    return value + rng.randint(1, 3) if isinstance(value, int | float) else f"{value or ''} Mark."


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_every_setting_of_every_pattern_can_be_changed(name):
    pattern, rng = every_pattern(name), random.Random(name)
    before, code = settings(pattern), str(pattern)
    for path, value in before.items():
        new = another(path, value, rng)
        if (name, path) == ("PlanExecute", "tools"):  # refused beside an executor of its own
            continue
        changed = replace(pattern, {path: new})
        after = settings(changed)
        assert after.get(path) == new or any(key.startswith(f"{path}.") for key in after), path
        others = {key: value for key, value in before.items() if not key.startswith(path)}
        others = {key: value for key, value in others.items() if not path.startswith(f"{key}.")}
        assert {key: after[key] for key in others} == others
        assert str(changed) != code and (settings(pattern), str(pattern)) == (before, code)


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_a_changed_text_reaches_the_model_wherever_the_old_one_did(name):
    def texts(pattern):
        Runner(pattern, model=(model := Recording())).run(
            "x", **{"history": []} if name == "Chat" else {}
        )
        return " ".join(model.texts)

    class Recording(Obliging):
        texts = ()

        def complete(self, request):
            self.texts += tuple(message.text for message in request.messages)
            return super().complete(request)

    pattern = every_pattern(name, Agent("Work hard."))
    before, checked = texts(pattern), 0
    for path, value in settings(pattern).items():
        if path.endswith(("prompt", "instructions")) and value.strip():
            fixed = max(value.replace("{", "}").split("}")[::2], key=len).strip()
            if fixed in before and (name, path) != ("Fallback", "patterns.1.instructions"):
                assert "@@" in texts(replace(pattern, {path: f"{value}@@"})), path
                checked += 1
    assert (checked or name == "Agent") and texts(pattern) == before


def test_a_path_may_start_at_a_name():
    loop = nested()
    assert settings(loop)["body.0.routes.long.patterns.1.instructions"] == "Shorten."
    better = replace(loop, {"shorten.instructions": "Halve it.", "max_iterations": 1})
    assert sent(better).count("Halve it.") == 1 and "Halve it." not in sent(loop)
    assert "Shorten." not in str(better)  # one object in two places


def test_a_whole_path_changes_one_place():
    better = replace(nested(), {"body.0.routes.long.patterns.1.instructions": "Halve it."})
    assert "Halve it." in str(better) and "Halve it." not in sent(better)


def test_a_copy_shares_no_pattern_with_the_original():
    loop = nested()
    replace(loop, {}).body[0].target.routes["only"].patterns[1].instructions = "Halve it."
    assert "Halve it." not in sent(loop)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_iteration": 3}, "no setting 'max_iteration'. The nearest are 'max_iterations'"),
        ({"shorten.instruction": ""}, "nearest are 'shorten.instructions'"),
        ({"instructions": ""}, "nearest are 'body.0.routes.long.patterns.0.instructions'"),
        ({"max_iterations": 0}, "must be at least 1"),
        ({"body.0": 7}, "not runnable"),
        ({"body": str, "body.0.default": "only"}, "is inside 'body'"),
        ([("max_iterations", 3)], "must be {path: value}"),
    ],
)
def test_a_wrong_change_is_explained(changes, message):
    with pytest.raises(ConfigError, match=message):
        replace(nested(), changes)


def test_a_name_that_two_patterns_have_is_refused():
    with pytest.raises(ConfigError, match=r"2 patterns are named 'a'.*'patterns\.1\.model'"):
        replace(p.PatternChain([Agent(name="a"), Agent(name="a")]), {"a.model": "local"})


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        (p.PatternChain(["writer"]), "patterns.0.instructions"),
        (p.PatternChain([("first", "writer")]), "first.instructions"),
        (p.PatternChain({"first": Agent()}), "patterns.first.instructions"),
        (p.Parallel({"first": "writer"}), "writer.instructions"),
        (p.Critique("writer", "critic"), "critic.instructions"),
        (p.Swarm(["writer", "critic"], "writer"), "agents.0.instructions"),
        (p.Swarm({"a": ("writer", "Writes."), "b": str}), "agents.a.0.instructions"),
        (p.ReActAgent([Agent().as_tool("ask")]), "tools.0.instructions"),
        (p.CodeAgent([Agent().as_tool("ask")]), "tools.0.instructions"),
        (p.ReflexionAgent(), "pattern.instructions"),
        (p.PlanExecute(), "executor.instructions"),
        (p.Supervisor({"team": {"a": Agent()}}), "workers.team.a.instructions"),
        (p.Workflow().add_node("work", "writer", timeout=60), "nodes.work.instructions"),
    ],
)
def test_every_kind_of_child_can_be_reached(pattern, path):
    def instructed(pattern):
        spans = Runner(pattern, model=Obliging()).run("x").trace.walk()
        return any(m.text == "Be loud." for span in spans for m in span.messages)

    changed = replace(pattern, {path: "Be loud."})
    assert instructed(changed) and not instructed(pattern)
    assert instructed(replace(changed, {"name": "again"}))
    assert instructed(eval(str(changed), {**vars(p), **{n: getattr(p, n) for n in p.__all__}}))


class Translates(BasePattern):
    def run(self, task, **kwargs):
        return self.writer.run(task)


class Plain(Translates):
    def __init__(self, language, tone="dry"):
        self.writer = Agent(f"Into {language}, {tone}.")


class Forwarding(Plain):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)


@attrs.define
class Slotted(Translates):
    language: str
    tone: str = "dry"
    writer: Agent = attrs.field(init=False)

    def __attrs_post_init__(self):
        self.writer = Agent(f"Into {self.language}, {self.tone}.")


@attrs.frozen(slots=False)
class Frozen(Translates):
    _language: str
    tone: str = "dry"

    def __attrs_post_init__(self):
        object.__setattr__(self, "writer", Agent(f"Into {self._language}, {self.tone}."))


@dataclasses.dataclass
class Data(Translates):
    language: str
    tone: str = "dry"
    notes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        super().__init__(name="data")
        self.writer = Agent(f"Into {self.language}, {self.tone}.")


STYLES = [Plain, Forwarding, Slotted, Frozen, Data]


@pytest.mark.parametrize(
    "carry", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("cls", STYLES)
def test_a_subclass_needs_no_work(cls, carry):
    pattern = carry(cls("German"))
    found = settings(pattern)
    assert (found["language"], found["writer.instructions"]) == ("German", "Into German, dry.")
    assert "Into German, warm." in sent(replace(pattern, {"tone": "warm"}))
    modelled = replace(pattern, {"writer.model": ScriptedModel(["Salut"])})
    french = replace(modelled, {"language": "French"})
    assert settings(french)["writer.instructions"] == "Into French, dry."
    assert (french.run("Hi").answer, settings(pattern)) == ("Salut", found)
    assert settings(eval(str(pattern))) == found


@pytest.mark.parametrize("cls", [Plain, Forwarding, Slotted, Data])
def test_assigning_on_ones_own_class_is_plain_python_and_a_copy_is_the_same(cls):
    pattern = cls("German")
    pattern.language = "French"
    for each in (pattern, replace(pattern, {}), replace(pattern, {"tone": "dry"})):
        assert each.language == settings(each)["language"] == "French"
        assert "Into German" in sent(each)
    assert "Into Dutch" in sent(replace(pattern, {"language": "Dutch"}))


def test_a_copy_has_the_later_assignments():
    pattern = Plain("German")
    pattern.writer.instructions, pattern.note = "Be loud.", "mine"
    copied = replace(pattern, {"language": "French"})
    assert "Be loud." in sent(copied) and copied.note == "mine"
    again = eval(str(pattern))
    assert "Be loud." in sent(again)


def test_a_copy_has_no_attribute_that_was_assigned_and_deleted():
    pattern = p.PatternChain([str.upper])
    with mock.patch.object(pattern, "run", lambda task, **kwargs: PatternResult("mocked")):
        assert pattern.run("a").answer == "mocked"
    pattern.note = "mine"
    del pattern.note
    copied = replace(pattern, {})
    assert (copied.run("a").answer, hasattr(copied, "note")) == ("A", False)
    assert str(pattern) == "PatternChain([str.upper])"


def test_a_copy_of_a_child_keeps_its_description():
    writer = p.Child(Agent("Write."))
    writer.description = "Does the prose."
    swarm = replace(p.Swarm([writer, Agent("Check.")]), {"agents.0.instructions": "Rhyme."})
    assert swarm.agents[0].description == "Does the prose."


def test_a_built_ins_setting_is_converted_and_checked_when_assigned():
    rag = p.RAGAgent(lambda query: ["A passage."])
    rag.prompt = "Briefly: {passages} {task}"
    with pytest.raises(ConfigError, match="no field"):
        rag.prompt = "{nothing}"
    assert sent(rag) == "Briefly: [1] A passage. x"  # with no preamble, as when it is passed
    rag.prompt = Prompt("Again: {task}", "task")
    assert (sent(rag), settings(rag)["prompt"]) == ("Again: x", "Again: {task}")


def test_a_subclass_of_a_built_in_has_its_bases_settings():
    class Manual(p.RAGAgent):
        def __init__(self):
            super().__init__(lambda query: ["A passage."])
            self.prompt = "Own: {task}"

    assert sent(Manual()) == "Own: x"
    assert sent(replace(Manual(), {"prompt": "New: {task}"})) == "New: x"


def test_a_subclass_of_workflow_has_its_nodes():
    class Flow(p.Workflow):
        def __init__(self):
            super().__init__()
            self.add_node("first", Agent("One."))

    flow = Flow().add_node("second", Agent("Two.")).add_edge("first", "second")
    assert sent(replace(flow, {"nodes.first.instructions": "Uno."})) == "Uno. x Two. x"
    assert sent(flow) == "One. x Two. x"


def test_an_assignment_keeps_what_the_object_has_gathered():
    class Counting(BasePattern):
        def __init__(self, limit=1, words=""):
            self.limit, self.words = limit, words.split()
            self.seen, self.lock, self.stats = [], threading.Lock(), {"runs": 0}

        def run(self, task, **kwargs):
            self.seen.append(task)
            self.stats["runs"] += 1
            return PatternResult(task)

    pattern = Counting()
    lock = pattern.run("x") and pattern.lock
    pattern.limit = 5
    assert (pattern.seen, pattern.stats, pattern.lock) == (["x"], {"runs": 1}, lock)
    pattern.words = ["already", "split"]
    assert (pattern.words, pattern.limit) == (["already", "split"], 5)


def test_a_runner_keeps_its_waiting_runs_when_its_budget_is_assigned():
    runner = Runner(p.HITL())
    runner.run("x", run_id="r")
    runner.budget = p.Budget(model_calls=1)
    assert runner.resume("r", "approve").ok


def test_a_list_that_was_changed_in_place_is_read_as_it_is_now():
    chain, given = p.PatternChain(steps := [str.upper]), p.Loop(body := [str.upper])
    chain.patterns.append(str.strip)
    steps.clear(), body.clear()
    assert str(replace(chain, {})) == "PatternChain([str.upper, str.strip])"
    assert str(given) == "Loop([str.upper])"
    assert str(p.PatternChain(each for each in [str.upper])) == "PatternChain([str.upper])"


def test_patterns_that_know_each_other_are_copied():
    class Peer(BasePattern):
        def __init__(self, size):
            self.size, self.peers = size, []

        def run(self, task, **kwargs):
            return PatternResult(task)

    peers = [Peer(size) for size in range(12)]
    for peer in peers:
        peer.peers = [*peers]
    assert len(settings(peers[0])) < 200 and len(str(peers[0])) < 20_000
    assert replace(peers[0], {"size": 99}).peers[1].size == 1


class Connected(BasePattern):
    def __init__(self, api_key, lock=None):
        self.editor = Child(str.upper)

    def run(self, task, **kwargs):
        steps = StepLog(None)
        return steps.finish(steps.need(self.editor, task))


def test_a_pickle_leaves_out_an_argument_that_the_pattern_did_not_keep():
    data = pickle.dumps(Connected("sk-secret", threading.Lock()))
    assert b"sk-secret" not in data
    with pytest.raises(ConfigError, match="left out its argument 'api_key'"):
        replace(pickle.loads(data), {})
    assert replace(pickle.loads(data), {"api_key": "", "lock": None}).run("x").answer == "X"


def test_a_function_that_a_subclass_holds_as_a_child_is_a_setting():
    assert replace(Connected(""), {"editor": str.lower}).run("X").answer == "x"


def test_a_child_whose_length_is_zero_is_listed_and_copied():
    class Pile(BasePattern):
        def __init__(self, limit=1):
            self.limit = limit

        def __len__(self):
            return 0

        def run(self, task, **kwargs):
            return PatternResult(task)

    chain = p.PatternChain([Pile()])
    assert settings(chain)["patterns.0.limit"] == 1
    assert replace(chain, {}).patterns[0] is not chain.patterns[0]
