"""One of each pattern, and a model that serves them all. What is built here can be pickled."""

import re

from brain import patterns as p
from brain.patterns import Reply, ToolCall, Usage


class Obliging:
    """Calls the first tool once, fills in the schemas of the built-in patterns, or else echoes."""

    def __init__(self):
        self.calls = []

    def complete(self, request):
        last = request.messages[-1]
        self.calls.append(last.text)
        usage = Usage(input_tokens=1, output_tokens=1)
        if request.tools and last.role == "user":
            return Reply("", [ToolCall(request.tools[0].name, {"task": last.text})], usage=usage)
        stub = re.search(r"^def (\w+)\(task", request.messages[0].text, re.MULTILINE)
        if stub and request.messages[0].role == "system" and not last.text.startswith("Output:"):
            return Reply(f"```python\n{stub[1]}({str(last.text)!r})\n```", usage=usage)
        fields = (request.output or {}).get("properties", {})
        known = {"score": '{"score": 0.5}', "steps": "1. Look\n2. Tell", "thoughts": "- a\n- b"}
        echo = f"<{' '.join(last.text.split())[-150:]}>"
        return Reply(next((known[name] for name in fields if name in known), echo), usage=usage)


def look_up(task):
    return f"All about {task}"


def passages(query, where=None):
    return [look_up(query)]


def only(task):
    return "only"


def halves(task):
    return [task, task + "'"]


def approve(question):
    return "approve"


def hand_over(task):
    return "HANDOFF: second"


def workflow(child):
    flow = p.Workflow()
    flow.add_node("work", child)
    flow.set_entry("work")
    return flow


class NewChat(p.BasePattern):
    """Names a new conversation for its `Chat`, unless that is part of one already."""

    def __init__(self, chat):
        self.chat = chat

    def run(self, task, **kwargs):
        steps, run = p.StepLog(None, **kwargs), p.current_run()
        run.answer_follows()
        id = None if run.in_chat or "history" in kwargs else run.idempotency_key
        return steps.pass_on(steps.run(self.chat, task, conversation=id))


AGENTS = {
    "Agent": p.Agent,
    "ReActAgent": lambda: p.ReActAgent([look_up]),
    "CodeAgent": lambda: p.CodeAgent([look_up]),
    "RAGAgent": lambda: p.RAGAgent(passages),
    "TreeOfThoughts with a model": lambda: p.TreeOfThoughts(depth=2, beam=1),
}

COMBINATORS = {
    "Blackboard": lambda child: p.Blackboard([child], p.Agent(), max_rounds=2, best_effort=True),
    "Chat": lambda child: NewChat(p.Chat(child)),
    "CodeAgent with a pattern": lambda child: p.CodeAgent({"child": child}),
    "Critique": lambda child: p.Critique(child, "critic", max_rounds=2, best_effort=True),
    "Debate": lambda child: p.Debate([child, child], p.Agent()),
    "Fallback": lambda child: p.Fallback([child, child]),
    "Guard": lambda child: p.Guard(child, before=bool, after=bool),
    "HITL": lambda child: p.HITL(child, reviewer=approve, expires=3600, default="reject"),
    "Loop": lambda child: p.Loop(child, max_iterations=2),
    "Map": lambda child: p.Map(child, halves, p.Agent()),
    "Parallel": lambda child: p.Parallel([child, child], p.Agent()),
    "PatternChain": lambda child: p.PatternChain([child, child]),
    "PatternRouter": lambda child: p.PatternRouter({"only": child}, only),
    "PlanExecute": lambda child: p.PlanExecute(executor=child),
    "Race": lambda child: p.Race([child], accept=bool),
    "ReActAgent with a pattern": lambda child: p.ReActAgent({"child": child}),
    "ReflexionAgent": lambda child: p.ReflexionAgent(child, max_iterations=2),
    "Retry": lambda child: p.Retry(child, backoff=0.001),
    "Runner": p.Runner,
    "Saga": p.Saga,
    "Supervisor": lambda child: p.Supervisor({"worker": child}),
    "Swarm": lambda child: p.Swarm({"first": hand_over, "second": child}),
    "TreeOfThoughts": lambda child: p.TreeOfThoughts(child, depth=2, beam=1),
    "Vote": p.Vote,
    "Workflow": workflow,
}


def every_pattern(name, child=None):
    """The pattern of this name; a combinator is built around `child`, or around an `Agent`."""
    return AGENTS[name]() if name in AGENTS else COMBINATORS[name](child or p.Agent())
