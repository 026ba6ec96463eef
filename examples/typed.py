"""A pattern of your own among the built-in ones, in a file that passes `mypy --strict`."""

from dataclasses import dataclass
from typing import Any, TypedDict

from brain.models import Reply, Request
from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    Budget,
    Fallback,
    Loop,
    Parallel,
    PatternChain,
    PatternResult,
    PatternRouter,
    ReActAgent,
    Runner,
    Vote,
    Workflow,
    ask_model,
    once,
    parallel_map,
    tool,
)


class Parrot:
    """A model of your own needs one method."""

    def complete(self, request: Request) -> Reply:
        return Reply(request.messages[-1].text.splitlines()[-1])


@dataclass
class Translate(BasePattern):
    languages: list[str]

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        replies = parallel_map(lambda name: ask_model(f"Into {name}:\n{task}"), self.languages)
        return PatternResult(answer=once(" / ".join, [reply.text for reply in replies]))


@tool(idempotent=True)
def length(text: str) -> int:
    """Count the characters."""
    return len(text)


class State(TypedDict, total=False):
    input: str
    output: str


flow = Workflow[State]()


@flow.node
def output(input: str) -> str:
    return input.strip()


routes = {"short": Vote(Agent(), n=3), "long": Fallback([ReActAgent([length]), "writer"])}
pipeline = PatternChain(
    [
        PatternChain([flow, Translate(["German", "French"]), ("tidy", str.strip)]),
        PatternRouter(routes, lambda task: "long" if len(task) > 20 else "short"),
        Parallel({"same": Loop([Agent()], lambda text, round: round > 1), "size": length}),
        HITL(reviewer=lambda question: "approve"),
    ]
)

if __name__ == "__main__":
    result = Runner(pipeline, model=Parrot(), budget=Budget(model_calls=20)).run(" Hello ")
    calls: int = result.usage.model_calls
    print(result.raise_for_error().answer, calls, length("abc") + 1)
