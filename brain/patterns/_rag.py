"""Retrieval-augmented generation (Lewis et al., 2020)."""

from __future__ import annotations

from typing import Any

from brain._values import checks
from brain.errors import ContextOverflowError
from brain.patterns._author import (
    BasePattern,
    ModelLike,
    PatternResult,
    Prompt,
    Step,
    ask_model,
    current_run,
)
from brain.retrieval._retrieve import retrieve, search_function

ANSWER = """\
{passages}

Answer the question from the passages above, in a sentence or two. Cite them like [1]. \
If they do not hold the answer, say so.

Question: {task}"""

NOTHING_FOUND = "I found nothing about that in the documents."


class RAGAgent(BasePattern):
    """Answer from retrieved passages, and cite them.

    `metadata["sources"]` lists the passages that the model was given, so `[1]` is the first.
    With no hits it says so, and calls no model.

    Args:
        retriever: An `Index`, `f(query)` or `f(query, top_k)`, giving strings, dicts or hits.
        top_k: The most passages to use. Fewer are sent if they overflow the model's context.
        prompt: With `{passages}` and `{task}`.
        nothing_found: The answer when there are no hits.

    >>> from brain.testing import ScriptedModel
    >>> rag = RAGAgent(lambda query: ["Ada was born in 1815."], model=ScriptedModel(["1815 [1]"]))
    >>> rag.run("When was Ada born?").metadata["sources"][0]["text"]
    'Ada was born in 1815.'
    """

    def __init__(
        self,
        retriever: Any,
        *,
        top_k: int = 5,
        prompt: str = ANSWER,
        nothing_found: str = NOTHING_FOUND,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        search_function(retriever)  # refuses what is no retriever
        self.retriever = retriever
        self.top_k = checks.whole_number("top_k", top_k)
        self.prompt = Prompt(prompt, "passages", "task")
        self.nothing_found = checks.text("nothing_found", nothing_found)

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        brief = current_run().handover
        query = brief.question if brief and brief.sources is None else task
        try:
            sources = retrieve(self.retriever, query, self.top_k)
            answer, sources = self._answer(task, sources) if sources else (self.nothing_found, [])
        except Exception as error:
            return PatternResult.from_error(error)
        step = Step(0, "", "retrieve", query, f"{len(sources)} passages", answer)
        return PatternResult(answer, [step], 1, metadata={"sources": sources, "question": query})

    def _answer(self, task: str, sources: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
        while True:
            try:
                reply = ask_model(self.prompt.fill(passages=numbered(sources), task=task))
                return reply.text.strip(), sources
            except ContextOverflowError:
                if len(sources) == 1:
                    raise
                sources = sources[: (len(sources) + 1) // 2]


def numbered(sources: list[dict[str, Any]]) -> str:
    return "\n\n".join(f"[{i}] {source['text']}" for i, source in enumerate(sources, 1))
