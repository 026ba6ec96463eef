"""Retrieval-augmented generation (Lewis et al., 2020)."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Generic

import attrs

from brain.authoring import (
    DeclaredPattern,
    Message,
    OutputType,
    Part,
    PatternResult,
    Pen,
    Prompt,
    Reply,
    Step,
    StepLog,
    Value,
    ask_model,
    changed,
    checks,
    clip,
    current_run,
    declared,
    name_of,
    setting,
)
from brain.errors import ConfigError, CutOffError, OutputError
from brain.memory import EarlierTurns
from brain.patterns._agents.dialogue import (
    LEFT_OUT,
    REPAIR,
    Dialogue,
    Instructions,
)
from brain.patterns._agents.loop import AgentLoop
from brain.patterns._agents.sources import (
    Sources,
    as_asked,
    bare_question,
    citing,
    numbered,
    strongest,
)
from brain.patterns._examples import as_examples
from brain.retrieval import Index, retrieve

Where = Mapping[str, Any] | Callable[[Any], Any]

ANSWER = """\
{passages}

Question: {task}"""

# A small model follows an example where it ignores an instruction. Opening with the citation
# also keeps it from asking the question back.
PREAMBLE = (
    Message(
        "system",
        "Answer the question from the numbered passages, keeping to their exact words for names, "
        "numbers and terms. Cite each passage that you use. Answer in the question's language, "
        "and as fully as it needs. If the passages do not hold the answer, say so.",
    ),
    Message(
        "user",
        "[2] Malt is made by steeping barley in water for about two days and drying it in a kiln."
        "\n\n[1] Barley is sown in spring.\n\nQuestion: How does barley become malt?",
    ),
    Message(
        "assistant",
        "According to [2], malt is made by steeping barley in water for about two days and "
        "drying it in a kiln.",
    ),
    Message(
        "user",
        "[2] The ferry runs twice a day.\n\n[1] The harbour was dredged in 1902. Its lighthouse, "
        "designed by the Scottish engineer Ellen Marsh, burned whale oil until 1931.\n\n"
        "Question: Who designed the lighthouse?",
    ),
    Message(
        "assistant",
        "According to [1], the lighthouse was designed by the Scottish engineer Ellen Marsh.",
    ),
)

FOLLOW_UP = """\
{conversation}
user: {task}

Rewrite the user's last message as a question that makes sense without the conversation. \
Reply with that question alone."""

NOTHING_FOUND = "I found nothing about that in the documents."

_KEYWORD_CUTOFF = 0.7
_SENTENCE = re.compile(r".+?(?:[.!?]\s+|[。！？\n]\s*|$)", re.DOTALL)


def _messages(given: Any) -> tuple[Message, ...]:
    if not isinstance(given, list | tuple) or not all(type(each) is Message for each in given):
        raise checks.wrong_type('preamble must be a list such as [Message("system", text)]', given)
    return tuple(given)


@declared
class RAGAgent(DeclaredPattern, Generic[Value]):
    """Answer from retrieved passages, and cite them.

    `metadata["sources"]` lists the passages that the model was given, so `[1]` is the first. Each
    is a dict of `id`, `text`, `source`, `score` and `metadata`. `metadata["question"]` is what was
    searched for, which as the executor of a `PlanExecute` is the step. Web pages that the model
    cites follow the passages, and `"confidence"` is as for `Agent`. With no hits it says so, and
    calls no model.

    `metadata["cited"]` has the numbers that the answer cites, which may be none. If another passage
    has over twice as many of the answer's words as a cited one, its number stands in that one's
    place. The number of a passage that was not sent is in `"unknown_citations"`, and `explain()`,
    the notebook and `brain ask` warn of it.

    A reply that reaches the token limit is a failure that keeps its text, unless the model was
    only repeating itself: then the answer is what it said before that. The failure's exception is a
    `CutOffError`. `stream_text` has shown the repeats by then, so it raises in either case.

    Args:
        retriever: An `Index`, `f(query)` or `f(query, top_k)`, giving strings, dicts or hits.
        where: The metadata that a passage must have, or a function of the run's context that
            gives it. The retriever must have a parameter `where`.
        rerank: `f(query, passages)`, which gives a score for each text. The retriever is asked for
            25 more than `top_k`, and those that score best are used. Its model calls count against
            the budget, and a resume does not repeat it.
        instructions: Added to the system prompt. Text, or a function of no arguments.
        output: A type for `result.value`, as for `Agent`. The preamble then has no examples, and
            with no hits the run fails, with `nothing_found` as its error.
        top_k: The most passages to use. Fewer are sent if they overflow the model's context.
        cutoff: Leave out hits that score under this share of the best, unless they cover another
            part of the question. By default 0.7 for an `Index`'s keyword scores, and otherwise
            0, which keeps all. It is 0 too if the best keyword score is 1 or less, as when most
            passages have the question's words.
        prompt: With `{passages}` and `{task}`.
        preamble: The messages before the prompt. By default instructions and two short examples,
            or none if you give a `prompt`.
        nothing_found: The answer when there are no hits.
        follow_up_prompt: In a `Chat`, one more model call turns a follow-up into a question to
            search for. This is its prompt, with `{conversation}` and `{task}`.
        repair_prompt: Goes back with a reply that does not fit `output`, with `{error}`.

    >>> from brain.testing import ScriptedModel
    >>> passages = ["Babbage was born in 1791.", "Ada was born in 1815."]
    >>> rag = RAGAgent(lambda query: passages, model=ScriptedModel(["In 1815 [2]."]))
    >>> result = rag.run("When was Ada born?")
    >>> result.answer, result.metadata["cited"]
    ('In 1815 [2].', [2])
    """

    retriever: Any
    _: KW_ONLY
    where: Where | None = None
    rerank: Callable[[str, list[str]], Any] | None = setting(
        checks.function, "query", "passages", default=None
    )
    instructions: Instructions = setting(checks.instructions, default="")
    output: OutputType[Value] = setting(checks.output, default=None)
    top_k: int = setting(checks.whole_number, default=5)
    cutoff: float | None = setting(checks.amount, default=None, optional=True)
    prompt: Prompt = setting(Prompt, "passages", "task", default=ANSWER)
    preamble: Sequence[Message] | None = setting(_messages, default=None, optional=True)
    nothing_found: str = setting(checks.text, default=NOTHING_FOUND)
    follow_up_prompt: Prompt = setting(Prompt, "conversation", "task", default=FOLLOW_UP)
    repair_prompt: Prompt = setting(Prompt, "error", default=REPAIR)

    def settings_changed(self, names: Collection[str]) -> None:
        checks.retriever(self.retriever, self.where)
        if (cutoff := self.cutoff) and cutoff > 1:
            raise ConfigError(f"cutoff is a share of the best score, from 0 to 1, got {cutoff}.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        brief = current_run().handover
        query = brief.question if brief and brief.sources is None else task
        sources: Sources = []
        try:
            dialogue = _WithPassages(self, task, sources)
            if query is task and current_run().in_chat and _is_follow_up(dialogue.history):
                query = self._as_meant(task, dialogue.history.messages[-6:])
            dialogue.is_streamed = self.output is None
            hits = retrieve(self.retriever, query, self.top_k, where=self.where, rerank=self.rerank)
            sources += self._select(hits, query)
            loop = _AnswerLoop(dialogue, self.output)
            if sources:
                result = loop.run()
            elif self.output is None:
                result = loop.answered(Reply(self.nothing_found))
            else:  # there is no value to give
                result = PatternResult(ok=False, error=self.nothing_found)
        except Exception as error:
            result = PatternResult.from_error(error, answer=_said(error))
        return _with_sources(result, query, sources)

    def draw_flow(self, pen: Pen) -> Part:
        retriever = pen.node(name_of(self.retriever), "tool")
        if self.rerank is not None:
            retriever = pen.chain(retriever, pen.node(name_of(self.rerank), "tool"))
        return pen.chain(retriever.saying("passages"), pen.node("model"))

    def _as_meant(self, task: str, recent: list[Message]) -> str:
        """What to search for, where the task may refer to earlier turns."""
        said = "\n".join(f"{message.role}: {clip(message.text, 500)}" for message in recent)
        prompt = self.follow_up_prompt.fill(conversation=said, task=task)
        reply = ask_model([Message("user", str(prompt))], lenient=True)
        before = next((m.text for m in reversed(recent) if m.role == "user"), "")
        bare = bare_question(reply.text, task, recent)
        query, whole = (
            as_asked(text.strip(), task, clip(before, 500)) for text in (bare, reply.text)
        )
        # A run that an earlier release paused has searched with the whole reply.
        return query if query == whole or changed("bare follow-up") else whole

    def _select(self, hits: Sources, query: str) -> Sources:
        cutoff = self.cutoff
        if cutoff is None and self.rerank is None and hits and isinstance(self.retriever, Index):
            # Up to 1, a score is a blend with meaning, or rests on words that most passages have.
            cutoff = _KEYWORD_CUTOFF if (hits[0]["score"] or 0) > 1 else 0
        return strongest(hits, query, cutoff) if cutoff else hits

    def _preamble(self) -> Sequence[Message]:
        if self.preamble is not None or self.prompt.template != ANSWER:
            return self.preamble or ()
        return PREAMBLE if self.output is None else PREAMBLE[:1]  # the examples answer in prose


class _WithPassages(Dialogue):
    """A dialogue whose task comes with passages. Those that do not fit are taken off `sources`."""

    def __init__(self, agent: RAGAgent, task: str, sources: Sources) -> None:
        super().__init__(agent.instructions, task, agent.repair_prompt, None, policy=None)
        self._prompt, self._preamble, self._passages = agent.prompt, agent._preamble(), sources
        self._shown_history: Sequence[Message] = self.history.messages

    def messages(self) -> list[Message]:
        prompt = self._prompt.fill(passages=numbered(self._passages), task=self._task.text)
        preamble = as_examples(self._preamble) if current_run().in_chat else self._preamble
        instructed = _instructed(preamble, "".join(message.text for message in self._system))
        asked, repairs = attrs.evolve(self._task, text=str(prompt)), itertools.chain(*self._turns)
        return [*instructed, *self._shown_history, asked, *repairs]

    def shorten(self) -> bool:
        """The earlier turns go first, then passages, and the examples before the last passage."""
        if self.history.shorten():
            self._shown_history = self.history.messages
        elif len(self._shown_history) > 3:
            self._shown_history = [Message("user", f"({LEFT_OUT})"), *self._shown_history[-2:]]
        elif len(self._passages) > 1:
            del self._passages[len(self._passages) * 2 // 3 :]
        elif self._preamble is PREAMBLE:
            self._preamble = PREAMBLE[:1]
        else:
            return False
        return True


class _AnswerLoop(AgentLoop):
    """The step of an agent that answers from passages."""

    def ask(self) -> Reply:
        try:
            reply = super().ask()
        except CutOffError as error:
            if self.output is not None or not (said := _before_loop(_said(error))):
                raise
            self.dialogue.add_sources(error.reply)
            return Reply(said, confidence=error.reply.confidence)
        return attrs.evolve(reply, text=reply.text.strip())

    def failed(self, error: Exception) -> PatternResult:
        return PatternResult.from_error(error, answer=_said(error))


def _said(error: Exception) -> str:
    return error.reply.text if isinstance(error, OutputError) and error.reply else ""


def _with_sources(result: PatternResult, query: str, sources: Sources) -> PatternResult:
    """The result as one step, with the passages before any web pages that the model cited."""
    found = f"{len(sources)} passage{'s' * (len(sources) != 1)}"
    result.steps, result.iterations = [Step(0, "", "retrieve", query, found, result.answer)], 1
    every = [*sources, *result.metadata.pop("sources", ())]
    cited = citing(result, query, sources)
    result.metadata = {"sources": every, "question": query, **cited, **result.metadata}
    return result


def _is_follow_up(earlier: EarlierTurns) -> bool:
    """Whether there are earlier turns. It is recorded, since more may come before a resume."""
    has_turns = bool(earlier.turns)
    return StepLog(None).holds(lambda: has_turns, role="RAGAgent: follow-up")


def _instructed(preamble: Sequence[Message], instructions: str) -> Sequence[Message]:
    """The preamble with the instructions in its system message, since some models take only one."""
    if not instructions:
        return preamble
    if preamble and preamble[0].role == "system":
        return [Message("system", f"{preamble[0].text}\n\n{instructions}"), *preamble[1:]]
    return [Message("system", instructions), *preamble]


def _before_loop(text: str) -> str:
    """What a reply said before it began to go round in circles, or nothing if it did not."""
    sentences = _SENTENCE.findall(text)[:-1]  # the last one is cut short
    keys = [re.sub(r"\[\d+\]|^\d+\.\s*$|\s", "", sentence) for sentence in sentences]
    first = {key: place for place, key in reversed(list(enumerate(keys)))}
    end = max(first.values(), default=0) + 1
    return "".join(sentences[:end]).strip() if len(sentences) - end >= 4 else ""
