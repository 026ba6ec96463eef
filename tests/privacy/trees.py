"""Random trees that redact, guard and remember, with models that repeat every marker they see.

A marker is a word such as `@ada3`, `CARD3`, `BOMB3` or `SECRET3`. Each model knows what must be
kept from it, and notes in `World.faults` when it is sent that.
"""

import itertools
import re

from brain import patterns as p
from brain.memory import Conversation, SemanticMemory
from brain.patterns import Reply, ToolCall, Usage
from tests.catalogue import COMBINATORS, approve, look_up, passages

USERS = ("ada", "bob", "eve")
MARKER = re.compile(r"@[a-z]{3}\d+|(?:CARD|BOMB|SECRET)\d+|!\w+")
CARD = re.compile(r"CARD\d+")
IN_TOOLS = {"CodeAgent with a pattern", "ReActAgent with a pattern", "Supervisor"}


def markers(text):
    return list(dict.fromkeys(MARKER.findall(text)))


def users_in(text):
    return {user for user in USERS if f"@{user}" in text}


def redact(text):
    return CARD.sub("[card]", text)


class World:
    """What the models and checks of one trial have met."""

    def __init__(self):
        self.faults, self.numbers = [], itertools.count()
        self.made, self.withheld, self.withheld_now = set(), set(), set()
        self.prompts = []  # for this turn: each leaf's name, and the messages that it was sent

    def next_turn(self):
        self.withheld |= self.withheld_now & self.made
        self.made, self.withheld_now, self.prompts = set(), set(), []

    def has_no_secret(self, result):
        secrets = {each for each in markers(result.answer) if each.startswith("SECRET")}
        self.withheld_now |= secrets
        return not secrets


class Model:
    """Drives every built-in pattern, and answers with all the markers of its request."""

    def __init__(self, world, kept_from=(), may_spill=False, redacts=False):
        self.world, self.kept_from = world, kept_from
        self.may_spill, self.redacts = may_spill, redacts

    def complete(self, request):
        world, last = self.world, request.messages[-1]
        sent = " ".join(f"{m.text} {m.tool_calls}" for m in request.messages)
        found = markers(sent)
        if len(users_in(sent)) > 1:
            world.faults.append(f"one prompt has two users' markers: {found}")
        if leaked := [m for m in found if m.startswith(self.kept_from) or m in world.withheld]:
            world.faults.append(f"a model was sent {leaked}")
        if name := re.search(r"leaf\d+", request.messages[0].text):
            world.prompts.append((name[0], request.messages))
        return self.reply(request, last, [each for each in found if each[0] != "!"])

    def reply(self, request, last, found):
        if "Summarise this conversation" in last.text:
            return Reply(" ".join(found) or "Nothing.")
        said = [*found, *(each for each in markers(last.text) if each[0] == "!")]
        if self.may_spill and "!spill" in said:
            self.world.made.add(secret := f"SECRET{next(self.world.numbers)}")
            said.append(secret)
        text, usage = " ".join(["Noted", *said]), Usage(input_tokens=1, output_tokens=1)
        text = redact(text) if self.redacts else text
        if request.tools and last.role == "user":
            return Reply("", [ToolCall(request.tools[0].name, {"task": text})], usage=usage)
        stub = re.search(r"^def (\w+)\(task", request.messages[0].text, re.MULTILINE)
        if stub and not last.text.startswith("Output:"):
            return Reply(f"```python\n{stub[1]}({text!r})\n```", usage=usage)
        fields = (request.output or {}).get("properties", {})
        known = {"score": '{"score": 0.5}', "steps": "1. Look", "thoughts": f"- {text}"}
        return Reply(next((known[name] for name in fields if name in known), text), usage=usage)


class Masking(p.BasePattern):
    def __init__(self, child):
        self.child = child

    def run(self, task, **kwargs):
        return self.child.run(redact(task))


class Either(p.BasePattern):
    """Sends some messages to a model that may see all, and the others redacted to its child."""

    def __init__(self, private, child):
        self.private, self.child = private, child

    def run(self, task, **kwargs):
        return self.private.run(task) if "!left" in task else self.child.run(redact(task))


def side(task):
    return "left" if "!left" in task else "right"


def redacting_workflow(left, right):
    flow = p.Workflow()
    flow.add_node("clean", lambda state: {"clean": redact(state["input"])})
    flow.add_node("left", left, input="clean").add_node("right", right, input="clean")
    return flow.add_conditional_edge("clean", lambda state: side(state["input"]), ["left", "right"])


def asks_if_told(task):
    if (
        "!wait" in task
        and p.ask_human("Go on?", choices=["approve", "reject"])["decision"] == "reject"
    ):
        return p.PatternResult(ok=False, error="No.", stop_reason="rejected")
    return task


def fails_if_told(task):
    if "!fail" in task:
        raise ValueError(task)
    return task


class Builder:
    """`tree()` makes one. `leaves` names the agents that must see their user's earlier turns."""

    def __init__(self, rng, world, store=None):
        self.rng, self.world, self.store = rng, world, store
        self.leaves, self.names = set(), itertools.count()

    def tree(self, depth=3, kept_from=(), is_checked=False, sees_turns=True):
        rng, world = self.rng, self.world

        def model(**options):
            return Model(world, **{"kept_from": kept_from, "may_spill": is_checked, **options})

        def child(also_from=(), **changes):
            state = {"is_checked": is_checked, "sees_turns": sees_turns, **changes}
            return self.tree(depth - 1, (*kept_from, *also_from), **state)

        if depth == 0 or (depth < 3 and rng.random() < 0.2):
            return self.leaf(model(), sees_turns, is_checked)
        if rng.random() < 0.5:
            name = rng.choice(list(COMBINATORS))
            inner = child(sees_turns=sees_turns and name not in IN_TOOLS)
            return p.Runner(COMBINATORS[name](inner), model=model())
        clean = ["CARD"]
        makers = [
            lambda: p.PatternChain([redact, child(clean)]),
            lambda: p.PatternChain([p.Agent(model=model(redacts=True)), child(clean)]),
            lambda: p.PatternChain([str, child(clean)], lambda result, n: redact(result.answer)),
            lambda: p.PatternRouter({"left": child(), "right": Masking(child(clean))}, side),
            lambda: p.Parallel([child(), p.PatternChain([redact, child(clean)])]),
            lambda: p.Map(child(clean), lambda task: [redact(task), "the rest"]),
            lambda: redacting_workflow(child(clean), child(clean)),
            lambda: Masking(child(clean)),
            lambda: Either(child(), child(clean)),
            lambda: built_on_the_spot(child(), child(clean)),
            lambda: (lambda inner: lambda task: inner.run(redact(task)))(child(clean)),
            lambda: guarded(child(["BOMB"], sees_turns=False)),
            lambda: p.Fallback([guarded(child(["BOMB"], sees_turns=False)), child()]),
            lambda: p.Parallel([guarded(child(["BOMB"], sees_turns=False)), child()], min_ok=1),
            lambda: p.Guard(child(is_checked=True), after=world.has_no_secret),
            lambda: p.Fallback([p.Guard(child(is_checked=True), after=world.has_no_secret), str]),
            lambda: p.PatternChain([child(), p.HITL(reviewer=approve), asks_if_told]),
            lambda: p.PatternChain([asks_if_told, child(), fails_if_told]),
            lambda: p.PatternRouter({"left": child(), "right": child()}, fails_if_told, "left"),
        ]
        made = rng.choice(makers)()
        return made if isinstance(made, p.BasePattern) else p.PatternChain([made])

    def leaf(self, model, sees_turns, is_checked):
        rng, name = self.rng, f"leaf{next(self.names)}"
        memory = Conversation(self.store, id=lambda user: f"{user} with {name}")
        memory = memory if rng.random() < 0.25 else None
        if sees_turns and not is_checked and memory is None:
            self.leaves.add(name)
        facts = SemanticMemory() if rng.random() < 0.15 else None
        options = {"model": model, "instructions": name}
        if facts:
            inner = p.Agent(memory=memory, **options)
            return p.ReflexionAgent(
                inner, lessons=facts, namespace=str, max_iterations=1, model=model
            )
        makers = [
            lambda: p.Agent(memory=memory, **options),
            lambda: p.Agent(memory=memory, examples=[("Hi", "Hello")], **options),
            lambda: p.ReActAgent([look_up], memory=memory, **options),
            lambda: p.RAGAgent(passages, **options),
            lambda: Asking(model),
            lambda: Redacting(
                name, model=Model(self.world, (*model.kept_from, "CARD"), is_checked)
            ),
        ]
        return rng.choice(makers)()


class Asking(p.BasePattern):
    def __init__(self, model):
        self.model = model

    def run(self, task, **kwargs):
        return p.PatternResult(p.ask_model(f"Please answer: {task}").text)


def built_on_the_spot(private, child):
    def step(task):
        return p.Saga(private).run(task) if "!left" in task else p.Saga(child).run(redact(task))

    return step


class Redacting(p.Agent):
    def run(self, task, **kwargs):
        return super().run(redact(task))


def guarded(child):
    return p.Guard(child, before=lambda task: "BOMB" not in task)
