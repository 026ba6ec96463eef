"""The kinds of node that have no children: effects, agents, changes to state, and failures."""

import re
import time

import attrs

from brain import patterns as p
from brain.errors import ModelError
from brain.memory import Conversation
from brain.patterns import PatternResult, Reply, ToolCall, Usage, current_run
from brain.tools import files, todo
from tests import pictures
from tests.parts import Do
from tests.simulation import oracle
from tests.simulation.ledger import words
from tests.simulation.trees import kind

PRICE = Usage(input_tokens=8, output_tokens=2, usd=1 / 64)  # of a call. Its sums are exact.
PICTURE = p.Attachment(pictures.image(size=(2, 2)))
STEERING = "Keep going."


def model_for(site, script=None):
    """A model that replies with what `script(messages)` gives: a text, a tool call or a `Reply`.

    By default that is the words of the task, and how many messages and attachments came with it.
    """

    def tell(messages):
        seen = f"{len(messages)}.{sum(len(message.attachments) for message in messages)}"
        return words(messages[-1].text, f"{site.name}={seen}")

    class Model:  # it has no attributes of its own, which would be part of the cache's key
        name = site.key

        def complete(self, request):
            site.trial.ledger.write("asked", self.name, current_run().id)
            if site.trial.outage:
                raise ModelError("The model is down.")
            if site.trial.budget:
                time.sleep(0.002)  # so that calls overlap
            messages = [message for message in request.messages if message.text != STEERING]
            assert len(request.messages) - len(messages) <= 1 or site.has("memory")
            if request.messages[-1].text == STEERING:
                site.trial.ledger.write("steered", self.name, current_run().id)
            if messages[-1].role == "assistant":  # it was steered while it gave this answer
                return Reply(messages[-1].text, usage=PRICE)
            said = (script or tell)(messages)
            if isinstance(said, ToolCall):
                return Reply("", [said], usage=PRICE)
            return said if isinstance(said, Reply) else Reply(said, usage=PRICE)

    return Model()


def calls_a_tool(name, arguments):
    """The script of an agent that calls one tool, with `arguments(task)`, and then answers."""

    def script(messages):
        if messages[-1].role == "user":
            return ToolCall(name, arguments(words(messages[-1].text)))
        return words(messages[-3].text, "" if messages[-1].is_error else messages[-1].text)

    return script


def writes_code(name, arguments):
    """As `calls_a_tool`, for a `CodeAgent`."""

    def script(messages):
        if len(messages) < 3 or not messages[-2].text.startswith("```"):
            return f"```python\nprint({name}(**{arguments(words(messages[-1].text))!r}))\n```"
        return words(messages[-3].text, "" if "Error" in messages[-1].text else messages[-1].text)

    return script


def effect_tool(site):
    """The node's tool. In a trial with no pauses, it needs no approval."""
    ledger, name, is_idempotent = site.trial.ledger, site.name, site.has("idempotent")

    def act(order: str) -> str:
        ledger.write("ran", name, current_run().id)
        return ledger.make(name, current_run().idempotency_key if is_idempotent else "")

    def undo(receipt, order):
        return ledger.undo(name, receipt)

    approval = site.has("approval") and site.trial.pauses
    undo = undo if site.has("undo") else None
    made = p.tool(act, name=name, approval=approval, idempotent=is_idempotent, undo=undo)
    return site.tools.setdefault(name, made)


class Calls(p.BasePattern):
    """A user's pattern that calls a tool."""

    def __init__(self, tool):
        self.tool = tool

    def run(self, task, **kwargs):
        return PatternResult(words(task, self.tool("order")))


TOOL_OPTIONS = {"undo": 0.7, "approval": 0.25, "idempotent": 0.2}


@kind(oracle.has_effect, 10, **TOOL_OPTIONS)
def tool_call(site):
    return Calls(effect_tool(site))


@kind(oracle.has_effect, 0, **TOOL_OPTIONS)
def tool_step(site):
    """Its argument is its task, so it goes first below a `fixed_task`."""
    return effect_tool(site)


@kind(oracle.has_effect, 4, **TOOL_OPTIONS)
def react_agent(site):
    script = calls_a_tool(site.name, lambda task: {"order": "order"})
    return p.ReActAgent([effect_tool(site)], model=model_for(site, script))


@kind(oracle.has_effect, 0.3, **TOOL_OPTIONS)
def code_agent(site):
    script = writes_code(site.name, lambda task: {"order": "order"})
    return p.CodeAgent([effect_tool(site)], model=model_for(site, script))


@kind(oracle.has_effect, 1.5, **TOOL_OPTIONS)
def deferred_tool(site):
    """An agent writes a to-do list, finds its tool, and calls it."""
    first = ToolCall("set_todo", {"items": ["Order"]}), ToolCall("search_tools", site.name)

    def script(messages):
        results = [message for message in messages if message.role == "tool"]
        if len(results) < 3:
            return [*first, ToolCall(site.name, {"order": "order"})][len(results)]
        assert "There is no tool" not in results[-1].text
        return words(messages[-7].text, "" if results[-1].is_error else results[-1].text)

    deferred = site.tools.setdefault(f"{site.name} deferred", p.tool(effect_tool(site), defer=True))
    return p.ReActAgent([todo(), deferred], model=model_for(site, script))


@kind(oracle.passes, 2)
def folder(site):
    """An agent makes a file, in a folder of the node's name, and changes it."""
    path = f"{site.name}/{site.key}"
    texts = [ToolCall("write_file", {"path": path, "text": text}) for text in ("draft", "final")]

    def script(messages):
        if messages[-1].role == "user":
            return Reply("", texts, usage=PRICE)
        return words(messages[-4].text)

    return p.ReActAgent(files(site.trial.root, write=True), model=model_for(site, script))


@kind(oracle.has_effect, 2)
def once(site):
    ledger, name = site.trial.ledger, site.name

    def act():
        return ledger.make(name)

    act.__name__ = name  # which the question of its outcome shows
    return Do(lambda task: words(task, p.once(act)))


@kind(oracle.has_effect, 0)
def keyed_function(site):
    """A function step that is safe by its key. It goes where a `tool_step` does."""
    ledger, name = site.trial.ledger, site.name
    return lambda task: ledger.make(name, current_run().idempotency_key)


@kind(oracle.is_rejected, 0.7)
def rejected_tool(site):
    ledger, name = site.trial.ledger, site.name
    act = p.tool(lambda order: ledger.make(name), name=f"reject_{name}", approval=True)
    return Calls(act)


@kind(oracle.passes, 3, memory=0.25)
def agent(site):
    trial = site.trial
    memory = Conversation(trial.store, id=trial.owner + site.key) if site.has("memory") else None
    return p.Agent(model=model_for(site), memory=memory)


@kind(oracle.passes, 1.5)
def many_agents(site):
    return p.Map(p.Agent(model=model_for(site)), lambda task: [f"{n} {task}" for n in range(4)])


@kind(oracle.passes, 0.5)
def rag_agent(site):
    model = model_for(site, lambda messages: words(messages[-1].text) + " [1]")
    return p.RAGAgent(lambda query, where=None: [f"{site.name}=found"], model=model)


@attrs.frozen
class Parcel:
    words: str
    sizes: tuple[int, ...]


@kind(oracle.passes, 1)
def typed_value(site):
    """The value crosses a pause."""

    def weigh(parcel: Parcel):
        return words(parcel.words, f"{site.name}={type(parcel.sizes).__name__}{sum(parcel.sizes)}")

    model = model_for(site, lambda said: f'{{"words": "{words(said[-1].text)}", "sizes": [1, 2]}}')
    return p.PatternChain([p.Agent(output=Parcel, model=model), review(site), weigh])


@kind(oracle.passes, 0.7)
def attachment(site):
    """A step gives a picture, which crosses a pause."""
    look = p.Agent(model=model_for(site))
    return p.PatternChain([lambda task: [words(task), PICTURE], review(site), look])


@kind(oracle.passes, 0.4)
def compaction(site):
    """An agent that outgrows its context. Its answer has the size of its last prompt."""

    def read(page: int) -> str:
        return f"Page {page}. " + "all quiet " * 400

    def script(messages):
        page = int((re.findall(r"Page (\d+)", messages[-1].text) or [0])[0])
        size = sum(message.estimated_tokens() for message in messages)
        usage = attrs.evolve(PRICE, input_tokens=size * 3 // 2)  # the agent goes by this
        if "Write notes" in messages[-1].text or page == 5:
            return Reply(f"{site.name}={size}", usage=usage)
        return Reply(
            "", [ToolCall("ask" if page == 3 else "read", {"page": page + 1})], usage=usage
        )

    read = p.tool(read, idempotent=True)
    tools = [read, p.tool(read, name="ask", approval=site.trial.pauses)]
    return FixedTask(p.ReActAgent(tools, context_tokens=8000, model=model_for(site, script)))


class FixedTask(p.BasePattern):
    """Gives its child the same task each time."""

    def __init__(self, child):
        self.child = p.Child(child)

    def run(self, task, **kwargs):
        steps = p.StepLog(None, **kwargs)
        return steps.finish(words(task, steps.need(self.child, "n0=fixed").answer))


@kind(oracle.passes, 1)
def delay(site):
    """It lets the branches beside it get ahead."""
    return lambda task: current_run().sleep(0.01) or words(task)


@kind(oracle.passes, 1.5)
def review(site):
    return p.HITL(reviewer=site.trial.reviewer)


DAY = 24 * 60 * 60


@kind(oracle.passes, 2, in_a_tool=0.3, against_a_timer=0.3)
def event(site):
    """A calm run has its event at once."""
    sent = f"{site.name}=sent"

    def wait(task):
        return words(task, p.wait_for(sent) if site.trial.pauses else sent)

    child = p.tool(wait, idempotent=True) if site.has("in_a_tool") else wait
    if site.has("against_a_timer") and site.trial.is_queued:
        return p.Race([lambda task: current_run().sleep(1000 * DAY) or "n0=late", child])
    return child


@kind(oracle.passes, 1.5, times_out=0.5)
def timer(site):
    """Only a queued run gives up its thread to sleep."""

    def wait(task):
        if site.has("times_out") and site.trial.pauses:
            p.wait_for("never", timeout=3 * DAY, default=None)
        elif site.trial.is_queued:
            current_run().sleep(3 * DAY)
        return words(task)

    return wait


@kind(oracle.passes, 1)
def ignored_review(site):
    ledger = site.trial.ledger
    remind = DAY, lambda q: ledger.write("reminded", site.name, q["run_id"], "", q["id"])
    return p.HITL(reviewer=site.trial.reviewer, expires=3 * DAY, default="approve", remind=remind)


@kind(oracle.passes, 1)
def changed_step(site):
    new = p.Changed(site.name, lambda task: words(task, f"{site.name}=new"), old=lambda task: "")
    return p.PatternChain([new, p.Changed("removed", None, old=lambda task: ""), review(site)])


def count_turn(key):
    """Add to a list in the run's state, and give its length. All branches share a log, too."""
    current_run().state.setdefault("log", []).append(key)
    turns = current_run().state.setdefault(key, [])
    turns.append(len(turns))
    return len(turns)


@kind(oracle.passes, 2)
def state_step(site):
    return lambda task: words(task, f"{site.name}={count_turn(site.key)}")


@kind(oracle.fails_every_other_time, 0)
def flaky(site):
    return lambda task: PatternResult(words(task), ok=count_turn(site.key) % 2 == 0)


@kind(oracle.fails, 0.7, in_a_tool=0.3, at_a_cap=0.2)
def failure(site):
    def fail(task):
        raise RuntimeError("It failed.")

    if site.has("at_a_cap"):
        return p.Loop(lambda task: words(task), lambda text, round: False, max_iterations=1)
    return Calls(p.tool(fail, name=f"fail_{site.name}")) if site.has("in_a_tool") else fail


PLENTY = 1_000_000  # more tokens than any tree needs


@kind(oracle.fails, 0)
def overspending(site):
    """Asks until its `inner_budget` stops it. That may take a while, since the cache is free."""
    costly = Reply("More.", usage=attrs.evolve(PRICE, input_tokens=PLENTY))
    model = model_for(site, lambda messages: costly)
    return Do(lambda task: [p.ask_model(f"Again, {n}", model=model) for n in range(99)])
