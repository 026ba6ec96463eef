"""One Runner for each pattern of the catalogue and for each other feature of a run."""

import io
import re

import attrs
from opentelemetry.sdk.trace import TracerProvider

from brain import patterns as p
from brain.display import OpenTelemetry, Progress
from brain.memory import SemanticMemory
from brain.tools import todo
from tests import catalogue


class Model(catalogue.Obliging):
    """The catalogue's model, with a price and a stream, at a cost that no task's length changes."""

    def usd_for(self, usage):
        return 1e-6 * usage.tokens

    def complete(self, request):
        *earlier, last = request.messages
        ends = last.text if len(last.text) < 400 else f"{last.text[:200]} {last.text[-200:]}"
        messages = [*earlier, attrs.evolve(last, text=ends)]
        reply = super().complete(attrs.evolve(request, messages=messages))
        self.calls.clear()
        if "note" in (request.output or {}).get("properties", {}):
            reply = attrs.evolve(reply, text='{"note": "Thank you.", "stars": 5}', tool_calls=())
        for word in re.findall(r"\s*\S+", reply.text) if request.on_token else ():
            request.on_token(word)
        return reply


@attrs.define
class Review:
    note: str
    stars: int


def proceed(given, onward):
    return onward(given)


def count(task):
    state = p.current_run().state
    state["seen"] = [*state.get("seen", []), len(task)]
    return task


def agent_with(**settings):
    return p.ReActAgent([catalogue.look_up], **settings)


# Each gives the pattern, and the Runner's other settings.
OTHERS = {
    "typed output": lambda: (p.Agent(output=Review), {}),
    "examples": lambda: (p.Agent(examples=[(f"Task {n}", "Done") for n in range(50)]), {}),
    "lessons": lambda: (p.ReflexionAgent(lessons=SemanticMemory(), namespace="all"), {}),
    "state": lambda: (p.PatternChain([count] * 3), {}),
    "deferred tools": lambda: (
        p.ReActAgent([catalogue.look_up, todo(), p.tool(catalogue.only, defer=True)]),
        {},
    ),
    "budget": lambda: (agent_with(), {"budget": p.Budget(usd=100, tokens=10**9, seconds=600)}),
    "hooks": lambda: (agent_with(), {"around_model": proceed, "around_tool": proceed}),
    "permit": lambda: (agent_with(), {"permit": lambda name, arguments: "allow"}),
    "cache": lambda: (agent_with(), {"cache": "cache.db"}),
    "Progress": lambda: (agent_with(), {"on_event": Progress(io.StringIO())}),
    "OpenTelemetry": lambda: (agent_with(), {"on_event": OpenTelemetry(TracerProvider())}),
}
NAMES = [*catalogue.AGENTS, *catalogue.COMBINATORS, *OTHERS]


def runner(name, store=None):
    pattern, settings = OTHERS[name]() if name in OTHERS else (catalogue.every_pattern(name), {})
    return p.Runner(pattern, model=Model(), store=store, **settings)
