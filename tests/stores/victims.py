"""What the other processes in the crash and ownership tests run."""

import itertools
import os
import signal
import time
from pathlib import Path

from brain.errors import RunBusyError, StoreError
from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    CodeAgent,
    Loop,
    Parallel,
    PatternChain,
    PatternResult,
    RAGAgent,
    ReActAgent,
    Runner,
    ask_model,
    current_run,
    once,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall


class World:
    """Keeps a log that outlives the process, and kills the process at its `fatal`th moment."""

    def __init__(self, log, fatal=None):
        self.log, self.fatal, self.moments = Path(log), fatal, itertools.count()
        self.log.touch()

    def moment(self, event=None):
        if event and event.kind == "end" and event.span.kind == "model":
            self.note(f"finished {event.span.answer}")
        if next(self.moments) == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def note(self, line):
        with self.log.open("a") as file:
            file.write(f"{line!r}\n")

    def count(self, line):
        return self.log.read_text().splitlines().count(repr(line))

    def effect(self, what):
        self.moment()
        self.note(f"effect {what}")
        self.moment()
        return f"did {what}"

    def reply(self, messages):
        system, last = messages[0].text, messages[-1]
        if "tools" in system and last.role == "user":
            return [ToolCall("book", {"what": "hotel"}), ToolCall("book", {"what": "train"})]
        text = f"{system[:4]}-{sum(len(message.text) for message in messages)}"
        self.note(f"called {text}")
        return text


class Plain(BasePattern):
    def __init__(self, world):
        self.world = world

    def run(self, task, **kwargs):
        sent = once(self.world.effect, "mail")
        return PatternResult(answer=ask_model(f"{sent} {task} {kwargs}").text)


def nested(world, store):
    chain = PatternChain(
        [
            Parallel([Agent("left"), RAGAgent(lambda query: ["a passage"])]),
            Loop([Agent("loop"), lambda text: text * 2], max_iterations=2),
            ReActAgent({"book": world.effect}),
            Plain(world),
        ]
    )
    model = ScriptedModel(world.reply, usd=0.25)
    return Runner(chain, model=model, store=store, on_event=world.moment)


def run_nested(log, fatal, store):
    nested(World(log, fatal), store).run("Plan a trip", run_id=str(fatal), tone="dry")


def refund(world, store):
    chain = PatternChain([HITL(Agent("draft")), tool(world.effect, name="send_refund")])
    return Runner(
        chain, model=ScriptedModel(lambda m: "refund"), store=store, on_event=world.moment
    )


def run_refund(log, fatal, store):
    runner = refund(World(log, fatal), store)
    runner.resume(runner.run("Order 7", run_id=str(fatal)), "approve")


def coding(world, store):
    def reply(messages):
        blocks = ["x = [book('hotel')]", "x += [book('train')]\n', '.join(x)"]
        turn = len(messages) // 2 - 1
        return f"```python\n{blocks[turn]}\n```" if turn < 2 else messages[-1].text

    agent = CodeAgent({"book": world.effect})
    return Runner(agent, model=ScriptedModel(reply), store=store, on_event=world.moment)


def run_coding(log, fatal, store):
    coding(World(log, fatal), store).run("Plan a trip", run_id=str(fatal))


def wait_for(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)


def gated(world, store, gate):
    """After an approval: a step that waits for `gate`, then an effect."""

    def hold(task):
        world.note("holding")
        wait_for(gate)
        return task

    return Runner(PatternChain([HITL(), hold, tool(world.effect)]), store=store)


def race(log, store, barrier):
    world = World(log)
    runner = gated(world, store, lambda: world.count("busy") == 7)
    barrier.wait()
    try:
        world.note(runner.resume("r", "approve").answer)
    except RunBusyError as error:
        world.note("busy" if "already being run" in str(error) else str(error))


def hold_on(log, store, lease):
    world = World(log)
    try:
        gated(world, open_store(store, lease=lease), lambda: world.count("go")).resume(
            "r", "approve"
        )
    except RunBusyError:
        world.note("lost")


def fifty_runs(store, barrier):
    barrier.wait()
    for _ in range(50):
        Runner(PatternChain([str.upper, str.lower]), store=store).run("x").raise_for_error()


def filling(store):
    steps = [lambda text, n=n: str(n) * 40_000 for n in range(10)]
    return Runner(
        Parallel([PatternChain(steps, stop_on_failure=False), str], min_ok=1), store=store
    )


def fill_the_disk(log, store):
    import resource

    runner = filling(open_store(store))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))
    try:
        runner.run("x", run_id="r")
    except StoreError as error:
        World(log).note(str(error))


def keyed(world, store):
    @tool(idempotent=True)
    def charge(task):
        return world.effect(current_run().idempotency_key)

    return Runner(charge, store=store)


def run_keyed(log, store):
    keyed(World(log, fatal=1), store).run("x", run_id="r")
