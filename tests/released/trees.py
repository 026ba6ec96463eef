"""The patterns whose runs are in `samples/`. They use only the public API.

Never edit this file: a stored batch is found by the code of these functions and classes.
"""

import dataclasses
import logging
import re

import attrs

from brain import patterns as p
from brain.memory import Conversation


def note(call):
    """Calls go to a log, since a list of them could count as part of a pattern."""
    logging.getLogger("released").info(call)


class Model:
    """Calls the first tool once, fills in the built-in schemas, or else echoes."""

    def complete(self, request):
        note("model")
        last, usage = request.messages[-1], p.Usage(input_tokens=1, output_tokens=1)
        if request.tools and last.role == "user":
            name = request.tools[0].name
            arguments = {"amount": 500} if name == "pay" else {"task": last.text[-30:]}
            return p.Reply("", [p.ToolCall(name, arguments)], usage=usage)
        if paid := re.search(r"receipt for \d+", last.text):
            return p.Reply(paid[0], usage=usage)
        fields = (request.output or {}).get("properties", {})
        known = {"score": '{"score": 0.5}', "steps": "1. Look\n2. Tell", "thoughts": "- a\n- b"}
        echo = f"<{len(last.text)} {' '.join(last.text.split())[-40:]}>"
        return p.Reply(next((known[name] for name in fields if name in known), echo), usage=usage)


def look_up(task):
    note("look_up")
    return f"All about {task}"


@p.tool(approval=True)
def pay(amount: int):
    note(f"pay {amount}")
    return f"receipt for {amount}"


def passages(query):
    note("passages")
    return [f"All about {query}"]


def checked_passages(query):
    found = p.once(passages, query)
    p.ask_human("Use these?", found, choices=["approve"])
    return found


def worker():
    """A model call, a tool call and a model call, and then a pause."""
    return p.HITL(p.ReActAgent([look_up]))


def pick(task):
    return "short" if len(task) < 10 else "long"


def halves(task):
    return [task[:2], task[2:]]


def is_second(answer, iteration):
    return iteration == 2


def is_long(result):
    return len(result.answer) > 10


def is_never_enough(text):
    return False


def last_letter(answer):
    return answer[-1]


def length(answer):
    return len(answer) / 1000


def depth_reached(task, thoughts):
    return len(thoughts) / 10


def is_solved(task, thoughts):
    return len(thoughts) == 2


def numbered(result, index):
    return f"{index}: {result.answer}"


def lines(plan):
    return ["Look", plan[-10:]]


def hand_over(task):
    return "HANDOFF: second"


def allow_or_ask(name, arguments):
    return "ask" if name == "look_up" else "allow"


def next_node(state):
    return "done" if len(state["draft"]) > 30 else "again"


def has_input(state):
    return "input" in state


def graph():
    flow = p.Workflow(invariants=[has_input])
    flow.add_node("draft", worker())
    flow.add_node("redraft", worker(), input="draft")
    flow.add_node("send", worker(), input="draft")
    flow.set_entry("draft")
    flow.add_conditional_edge("draft", next_node, {"again": "redraft", "done": "send"})
    flow.add_edge("redraft", "send")
    return flow


def dataflow():
    flow = p.Workflow()

    @flow.node
    def facts(input):
        return look_up(input)

    @flow.route(after="facts", to=["review", "drop"])
    def choose(facts):
        return "review" if facts else "drop"

    @flow.node
    def review(facts):
        return worker().run(facts).answer

    @flow.node
    def drop(facts):
        return "dropped"

    return flow


class Plain(p.BasePattern):
    def __init__(self, child, ending):
        self.child, self.ending = child, ending

    def run(self, task):
        facts = p.once(look_up, task)
        answers = p.parallel_map(self.child.run, [task, facts])
        return p.PatternResult(" ".join(each.answer for each in answers) + self.ending)


@attrs.define
class Attrs(p.BasePattern):
    child: p.BasePattern
    ending: str = "!"

    def run(self, task):
        return p.PatternResult(self.child.run(task).answer + self.ending)


@dataclasses.dataclass
class Dataclass(p.BasePattern):
    child: p.BasePattern
    ending: str = "?"

    def run(self, task):
        return p.PatternResult(self.child.run(task).answer + self.ending)


def then_pause(pattern):
    return p.PatternChain([pattern, p.HITL(), p.Agent()])


def team():
    return [worker(), p.HITL(p.Agent("Be brief."))]


TREES = {
    "Agent": lambda: then_pause(p.Agent("Be brief.")),
    "Blackboard": lambda: p.Blackboard([worker()], p.Agent(), max_rounds=2),
    "Critique": lambda: p.Critique(worker(), p.Agent(), max_rounds=2, approved=is_never_enough),
    "Critique by name": lambda: p.Critique(worker(), "critic", max_rounds=2),
    "Debate": lambda: p.Debate(team(), worker()),
    "Debate with a key": lambda: then_pause(p.Debate(team(), key=len)),
    "Fallback": lambda: then_pause(p.Fallback([str.upper, worker()], accept=is_long)),
    "Guard": lambda: then_pause(p.Guard(worker(), before=bool, after=bool)),
    "HITL": worker,
    "HITL revised": worker,
    "HITL edited": lambda: then_pause(worker()),
    "Loop": lambda: p.Loop(worker(), until=is_second),
    "Map": lambda: p.Map(worker(), halves, worker()),
    "Parallel": lambda: p.Parallel(team(), worker()),
    "PatternChain": lambda: p.PatternChain([p.Agent(), worker(), worker()], numbered),
    "PatternRouter": lambda: p.PatternRouter({"short": worker(), "long": p.Agent()}, pick),
    "PatternRouter by a model": lambda: p.PatternRouter(
        {"short": worker(), "long": p.Agent()},
        p.classify({"short": "few words", "long": "many words"}),
        default="short",
    ),
    "PlanExecute": lambda: p.PlanExecute(executor=worker()),
    "PlanExecute with a parser": lambda: p.PlanExecute(p.Agent(), worker(), plan_parser=lines),
    "RAGAgent": lambda: then_pause(p.RAGAgent(passages)),
    "RAGAgent whose retriever asks": lambda: p.RAGAgent(checked_passages),
    "ReActAgent": lambda: then_pause(p.ReActAgent([pay])),
    "ReActAgent edited": lambda: then_pause(p.ReActAgent([pay])),
    "ReActAgent with a pattern": lambda: p.ReActAgent({"worker": worker()}),
    "ReflexionAgent": lambda: p.ReflexionAgent(worker(), max_iterations=2),
    "ReflexionAgent with an evaluator": lambda: p.ReflexionAgent(
        worker(), evaluator=length, max_iterations=2
    ),
    "Retry": lambda: p.Retry(worker(), attempts=2, accept=is_never_enough, backoff=0),
    "Runner": lambda: then_pause(
        p.Runner(worker(), budget=p.Budget(model_calls=5), permit=allow_or_ask)
    ),
    "Supervisor": lambda: p.Supervisor({"worker": worker()}),
    "Swarm": lambda: p.Swarm({"first": hand_over, "second": worker()}),
    "TreeOfThoughts": lambda: p.TreeOfThoughts(worker(), depth=2, beam=1),
    "TreeOfThoughts with functions": lambda: p.TreeOfThoughts(
        worker(), depth_reached, depth=2, beam=1, solved=is_solved
    ),
    "Vote": lambda: then_pause(p.Vote(team(), key=last_letter)),
    "Vote with a score": lambda: then_pause(p.Vote(worker(), n=2, score=length)),
    "Workflow of edges": graph,
    "Workflow of functions": dataflow,
    "nested routes": lambda: p.Loop(
        p.PatternRouter({"short": p.Map(worker(), halves), "long": graph()}, pick), is_second
    ),
    "nested teams": lambda: p.Supervisor(
        {"voters": p.Retry(p.Guard(p.Vote(team(), key=len), after=bool), accept=is_long)}
    ),
    "plain subclass": lambda: Plain(worker(), "."),
    "attrs subclass": lambda: Attrs(worker()),
    "dataclass subclass": lambda: Dataclass(worker()),
}

# These take a `Conversation`.
TALKERS = {
    "Agent in a conversation": lambda memory: then_pause(p.Agent(memory=memory)),
    "ReActAgent in a conversation": lambda memory: then_pause(p.ReActAgent([pay], memory=memory)),
    "ReActAgent edited in a conversation": lambda memory: then_pause(
        p.ReActAgent([pay], memory=memory)
    ),
}

# The answer to the first question of a run. Every other answer is "approve".
FIRST_DECISIONS = {
    "HITL revised": {"decision": "revise", "text": "Shorter."},
    "HITL edited": {"decision": "edit", "text": "My own words."},
    "ReActAgent edited": {"decision": "edit", "arguments": {"amount": 50}},
    "ReActAgent edited in a conversation": {"decision": "edit", "arguments": {"amount": 50}},
}


def build(name, store, conversation):
    if name in TALKERS:
        return TALKERS[name](Conversation(store, id=conversation))
    return TREES[name]()
