"""Retrieval-augmented generation (Lewis et al., 2020)."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, overload

import attrs

from brain.authoring import (
    BasePattern,
    Message,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    Prompt,
    Reply,
    Step,
    StepLog,
    Value,
    ask_model,
    checks,
    clip,
    current_run,
    name_of,
)
from brain.errors import ConfigError, ContextOverflowError, CutOffError, OutputError, WrongTypeError
from brain.memory import EarlierTurns
from brain.patterns._agents.dialogue import (
    LEFT_OUT,
    MAX_REPAIRS,
    REPAIR,
    Instructions,
    answer_of,
    as_examples,
    instructions_now,
)
from brain.patterns._agents.sources import Sources, as_asked, citing, numbered, strongest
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


class RAGAgent(BasePattern, Generic[Value]):
    """Answer from retrieved passages, and cite them.

    `metadata["sources"]` lists the passages that the model was given, so `[1]` is the first.
    `metadata["cited"]` has the numbers that the answer cites; if it cites none, or plainly the
    wrong one, that of the passage closest to it. If it cites a passage that was not sent, that
    number is in `"unknown_citations"`. With no hits it says so, and calls no model.
    Web pages that the model cites follow the passages, and `"confidence"` is as for `Agent`.

    A reply that reaches the token limit is a failure that keeps its text, unless the model was
    only repeating itself: then the answer is what it said before that.

    Args:
        retriever: An `Index`, `f(query)` or `f(query, top_k)`, giving strings, dicts or hits.
        where: The metadata that a passage must have, or a function of the run's context that
            gives it. The retriever must have a parameter `where`.
        instructions: Added to the system prompt. Text, or a function of no arguments.
        output: A type for `result.value`, as for `Agent`. With no hits the run then fails.
        top_k: The most passages to use. Fewer are sent if they overflow the model's context.
        cutoff: Leave out hits that score under this share of the best, unless they cover another
            part of the question. By default 0.7 for an `Index`'s keyword scores, and otherwise
            0, which keeps all.
        prompt: With `{passages}` and `{task}`.
        preamble: The messages before the prompt. By default instructions and two short examples,
            or none if you give a `prompt`.
        nothing_found: The answer when there are no hits.
        follow_up_prompt: In a `Chat`, asks what to search for, with `{conversation}` and `{task}`.
        repair_prompt: Goes back with a reply that does not fit `output`, with `{error}`.

    >>> from brain.testing import ScriptedModel
    >>> passages = ["Babbage was born in 1791.", "Ada was born in 1815."]
    >>> rag = RAGAgent(lambda query: passages, model=ScriptedModel(["In 1815 [2]."]))
    >>> result = rag.run("When was Ada born?")
    >>> result.answer, result.metadata["cited"]
    ('In 1815 [2].', [2])
    """

    @overload
    def __init__(
        self,
        retriever: Any,
        *,
        where: Where | None = ...,
        instructions: Instructions = ...,
        output: type[Value],
        top_k: int = ...,
        cutoff: float | None = ...,
        prompt: str = ...,
        preamble: Sequence[Message] | None = ...,
        nothing_found: str = ...,
        follow_up_prompt: str = ...,
        repair_prompt: str = ...,
        name: str | None = ...,
        model: ModelLike | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        retriever: Any,
        *,
        where: Where | None = ...,
        instructions: Instructions = ...,
        output: Any = ...,
        top_k: int = ...,
        cutoff: float | None = ...,
        prompt: str = ...,
        preamble: Sequence[Message] | None = ...,
        nothing_found: str = ...,
        follow_up_prompt: str = ...,
        repair_prompt: str = ...,
        name: str | None = ...,
        model: ModelLike | None = ...,
    ) -> None: ...
    def __init__(
        self,
        retriever: Any,
        *,
        where: Where | None = None,
        instructions: Instructions = "",
        output: Any = None,
        top_k: int = 5,
        cutoff: float | None = None,
        prompt: str = ANSWER,
        preamble: Sequence[Message] | None = None,
        nothing_found: str = NOTHING_FOUND,
        follow_up_prompt: str = FOLLOW_UP,
        repair_prompt: str = REPAIR,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.retriever = checks.retriever(retriever, where)
        self.where = where
        self.instructions = checks.instructions(instructions)
        self.output = checks.output(output)
        self.top_k = checks.whole_number("top_k", top_k)
        if cutoff is not None and checks.amount("cutoff", cutoff) > 1:
            raise ConfigError(f"cutoff is a share of the best score, from 0 to 1, got {cutoff}.")
        self.cutoff = cutoff
        self.prompt = Prompt(prompt, "passages", "task")
        if preamble is None:
            preamble = PREAMBLE if output is None else PREAMBLE[:1]  # the examples answer in prose
            preamble = preamble if prompt == ANSWER else ()
        if not isinstance(preamble, list | tuple) or not all(type(m) is Message for m in preamble):
            raise WrongTypeError(
                f'preamble must be a list such as [Message("system", text)], '
                f"got {checks.describe(preamble)}."
            )
        self.preamble = tuple(preamble)
        self.nothing_found = checks.text("nothing_found", nothing_found)
        self.follow_up_prompt = Prompt(follow_up_prompt, "conversation", "task")
        self.repair_prompt = Prompt(repair_prompt, "error")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        brief = current_run().handover
        query = brief.question if brief and brief.sources is None else task
        sources: Sources = []
        reply = Reply(self.nothing_found)
        try:
            earlier = EarlierTurns(task)
            if query is task and current_run().in_chat and _is_follow_up(earlier):
                query = self._as_meant(task, earlier.messages[-6:])
            if self.output is None:
                current_run().answer_follows()
            hits = retrieve(self.retriever, query, self.top_k, where=self.where)
            sources += self._select(hits, query)
            if sources or self.output is None:
                reply = self._answer(task, sources, earlier) if sources else reply
                earlier.answered(reply.text)
                result = PatternResult(answer_of(reply, self.output), value=reply.value)
            else:  # there is no value to give
                result = PatternResult(ok=False, error=self.nothing_found)
        except OutputError as error:
            result = PatternResult.from_error(error, answer=error.reply.text if error.reply else "")
        except Exception as error:
            result = PatternResult.from_error(error)
        found = f"{len(sources)} passage{'s' * (len(sources) != 1)}"
        result.steps, result.iterations = [Step(0, "", "retrieve", query, found, result.answer)], 1
        result.metadata = {
            "sources": [*sources, *reply.sources],
            "question": query,
            **citing(result, query, sources),
        }
        if reply.confidence is not None:
            result.metadata["confidence"] = reply.confidence
        return result

    def draw_flow(self, pen: Pen) -> Part:
        retriever = pen.node(name_of(self.retriever), "tool")
        return pen.chain(retriever.saying("passages"), pen.node("model"))

    def _as_meant(self, task: str, recent: list[Message]) -> str:
        """What to search for, where the task may refer to earlier turns."""
        said = "\n".join(f"{message.role}: {clip(message.text, 500)}" for message in recent)
        prompt = self.follow_up_prompt.fill(conversation=said, task=task)
        reply = ask_model([Message("user", str(prompt))], lenient=True)
        before = next((m.text for m in reversed(recent) if m.role == "user"), "")
        return as_asked(reply.text.strip(), task, clip(before, 500))

    def _select(self, hits: Sources, query: str) -> Sources:
        cutoff = self.cutoff
        if cutoff is None and hits and isinstance(self.retriever, Index):
            # Up to 1, a score is a blend with meaning, or rests on words that most passages have.
            cutoff = _KEYWORD_CUTOFF if (hits[0]["score"] or 0) > 1 else 0
        return strongest(hits, query, cutoff) if cutoff else hits

    def _answer(self, task: str, sources: Sources, earlier: EarlierTurns) -> Reply:
        """Ask the model. What does not fit its context is taken off the end of `sources`."""
        preamble, files = self.preamble, current_run().attachments
        history, instructions = earlier.messages, instructions_now(self.instructions)
        repairs: list[Message] = []
        while True:
            prompt = self.prompt.fill(passages=numbered(sources), task=task)
            asked = Message("user", str(prompt), attachments=files)
            shown = as_examples(preamble) if current_run().in_chat else preamble
            messages = [*_instructed(shown, instructions), *history, asked, *repairs]
            try:
                reply = ask_model(messages, output=self.output)
            except ContextOverflowError:
                if earlier.shorten():
                    history = earlier.messages
                elif len(history) > 3:
                    history = [Message("user", f"({LEFT_OUT})"), *history[-2:]]
                elif len(sources) > 1:
                    del sources[len(sources) * 2 // 3 :]
                elif preamble is PREAMBLE:
                    preamble = PREAMBLE[:1]  # the examples matter less than the last passage
                else:
                    raise
                continue
            except OutputError as error:
                said = error.reply.text if error.reply else ""
                if self.output is not None and len(repairs) < 2 * MAX_REPAIRS:
                    again = str(self.repair_prompt.fill(error=str(error)))
                    repairs += [Message("assistant", said or "(no text)"), Message("user", again)]
                    continue
                is_cut_prose = self.output is None and isinstance(error, CutOffError)
                if is_cut_prose and (said := _before_loop(said)):
                    return Reply(
                        said, confidence=error.reply.confidence, sources=error.reply.sources
                    )
                raise
            if not reply.text.strip():
                raise OutputError("The model gave an empty answer.", reply)
            return attrs.evolve(reply, text=reply.text.strip())


def _is_follow_up(earlier: EarlierTurns) -> bool:
    """It is recorded, so that a resume searches for the same though another turn has come."""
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
