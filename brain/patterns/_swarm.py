"""Agents that hand the work to each other."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY
from typing import Any

import attrs

from brain.authoring import (
    Bookmark,
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Handover,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    checks,
    current_run,
    declared,
    setting,
)
from brain.errors import ConfigError
from brain.memory import EarlierTurns
from brain.parsing import parse_choice
from brain.patterns._agents.actions import points_back
from brain.patterns._children import TeamLike, has_output, roster, team, transcript

TURN = """\
You are {name}, one of a team. If another should go on after you, end your reply with a line \
"HANDOFF: " and one of these names:
{others}

Request:
{task}
{work}
Do your part. Unless you hand over, give the whole answer to the request."""

DISPATCH = """\
Choose who should take this request first.

{agents}

Request:
{task}

Reply with one name and nothing else."""

_HANDOFF = r"[\W_]*(?P<word>(?i:hand[ -]?off))[*_` ]*[:：](?P<name>.*)"
# A handoff that is not on the last line is not followed, and a chat's user should not see it.
_STRAY_HANDOFF = r"(?m)[^\w\n.!?]*\bHAND[ -]?OFF[*_` ]*[:：].*$"
_HANDOFF_IN_FIELD = r'(HANDOFF: [^"\\]*)"'  # where a model that is held to a type puts it
_FINAL = r"[\W_]*FINAL(?:[\W_]*|[*_`]*:(?:\*\*)?(?P<answer>.*))"


def _name_or_child(start: ChildLike | None) -> Child | str | None:
    return start if start is None or isinstance(start, str) else Child(start)


@declared
class Swarm(DeclaredPattern):
    """Agents take turns, and each decides who is next.

    Each sees the request, the work so far and whom it may hand to. A last line `HANDOFF: name`
    passes on; `FINAL`, or neither, ends the run as `final` with that agent's answer. At
    `max_handoffs` or an `unknown_handoff`, the answer is all the work so far, and is not ok.
    `metadata["path"]` names the agents that ran. In a `Chat`, each turn begins with the agent that
    spoke last.

    An agent with an `output` type is for giving the answer, and cannot be the fixed start: a model
    that is held to a type has no line on which to hand over.

    If such a model does write a handoff, after the value or at the end of a text field, it is
    followed. A last reply that only points back, as "see above" does, gets the previous agent's
    work before it.

    Args:
        agents: Two or more: a list, `{name: child}` or `{name: (child, description)}`.
        start: The first agent's name, or a child that replies with it. A function gets the task,
            and a pattern `dispatch_prompt`. By default, or on an unknown reply, the first agent.
        max_handoffs: The most hand-overs, so one more agent than this may run.
        best_effort: Makes reaching `max_handoffs` ok, if there is any work.
        prompt: An agent's task, with `{name}`, `{others}`, `{task}` and `{work}`.
        dispatch_prompt: With `{agents}` and `{task}`.

    >>> swarm = Swarm({"desk": lambda task: "HANDOFF: bank", "bank": lambda task: "Refunded."})
    >>> result = swarm.run("I was charged twice")
    >>> result.answer, result.metadata["path"]
    ('Refunded.', ['desk', 'bank'])
    """

    agents: Converted[TeamLike, list[Child]] = setting(team)
    start: Converted[ChildLike | None, Child | str | None] = setting(_name_or_child, default=None)
    _: KW_ONLY
    max_handoffs: int = setting(checks.whole_number, default=6)
    best_effort: bool = False
    prompt: Prompt = setting(Prompt, "name", "others", "task", "work", default=TURN)
    dispatch_prompt: Prompt = setting(Prompt, "agents", "task", default=DISPATCH)

    def settings_changed(self, names: Collection[str]) -> None:
        known = [agent.name for agent in self.agents]
        if len(known) < 2:
            raise ConfigError(f"Swarm needs at least 2 agents, got {len(known)}.")
        if isinstance(self.start, str) and self.start not in known:
            raise ConfigError(f"start is {self.start!r}, but the agents are {known}.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("swarm_steps", **kwargs)
        agents = {agent.name: agent for agent in self.agents}
        # Only in a new run: one that is under way goes on as it began.
        if Bookmark().next_step is None and not isinstance(self.start, Child):
            _check_start(agents[self.start or self.agents[0].name])
        name, in_chat = self._first_speaker(steps, task, list(agents)), current_run().in_chat
        work: list[tuple[str, str]] = []
        lookup = Handover(task)  # a retriever must not search for the brief around it
        for round in range(1, self.max_handoffs + 2):
            steps.metadata["path"] = [*(who for who, _ in work), name]
            if in_chat:
                steps.metadata["echo"] = {_team_key(agents): name}  # kept with the turn
            others, so_far = roster(self.agents, without=name), transcript("Work so far", work)
            brief = self.prompt.fill(name=name, others=others, task=task, work=so_far)
            result = steps.need(agents[name], brief, round=round, handover=lookup)
            text, wanted = _read(result.answer, list(agents))
            if wanted is None and result.value is not None:
                wanted = _handoff_beside_value(result, list(agents))
            work.append((name, re.sub(_STRAY_HANDOFF, "", text).strip() if in_chat else text))
            if wanted is None:
                texts = [text for _, text in work if text]
                answer = "\n\n".join(texts[-2:] if points_back(text) else texts[-1:])
                if not (answer or result.value is not None or agents[name].is_function):
                    return steps.unfinished("", "final", f"{name} ended the run with no answer.")
                return steps.finish(attrs.evolve(result, answer=answer), "final")
            if wanted not in agents:
                why = f"{name} handed over to {wanted!r}, but the agents are {list(agents)}."
                return _unfinished(steps, work, "unknown_handoff", why)
            name = wanted
        why = f"No agent gave the answer within max_handoffs={self.max_handoffs}."
        return _unfinished(steps, work, "max_handoffs", why, self.best_effort)

    def _first_speaker(self, steps: StepLog, task: str, names: list[str]) -> str:
        """In a chat, the agent that spoke last. Otherwise the one that `start` names or chooses."""
        last = steps.call(_last_speaker, _team_key(names)) if current_run().in_chat else None
        if last in names:
            return str(last)
        if not isinstance(self.start, Child):
            return self.start or names[0]
        brief = self.dispatch_prompt.fill(agents=roster(self.agents), task=task)
        result = steps.need(self.start, task if self.start.is_function else brief)
        return parse_choice(result.answer, names) or names[0]

    def draw_flow(self, pen: Pen) -> Part:
        """Through one junction, since an arrow for each pair of agents would be a thicket."""
        agents = {agent.name: pen.child(agent) for agent in self.agents}
        handoff = pen.node("hand off?", "decision")
        for agent in agents.values():
            pen.link(agent, handoff)
            pen.link(handoff, agent, dashed=True)
        if isinstance(self.start, Child):
            first = pen.hub(pen.child(self.start), [("", agent) for agent in agents.values()])
        else:
            first = agents[self.start or self.agents[0].name]
        return Part(first.entry, handoff.exits, "final")


def _check_start(first: Child) -> None:
    if has_output(first):
        raise ConfigError(
            f"{first.name} starts this Swarm, but its output= leaves it no way to hand over. "
            "Start with an agent that replies in text, or give start= a child that chooses."
        )


def _team_key(names: Iterable[str]) -> str:
    return f"swarm of {', '.join(names)}"


def _last_speaker(team_key: str) -> Any:
    """Who of this team gave its last answer in the chat."""
    return EarlierTurns().echo(team_key)


def _read(reply: str, names: list[str]) -> tuple[str, str | None]:
    """An agent's work, and whom its last line hands to, if anyone."""
    work, _, last = reply.strip().rpartition("\n")
    if handoff := re.fullmatch(_HANDOFF, last):
        wanted = handoff["name"].strip()
        known = parse_choice(wanted, names)
        if known or handoff["word"].isupper():  # "Handoff: at noon" is prose
            return work.strip(), known or wanted
    if final := re.fullmatch(_FINAL, last):
        return f"{work}\n{(final['answer'] or '').strip()}".strip(), None
    return reply.strip(), None


def _handoff_beside_value(result: PatternResult, names: list[str]) -> str | None:
    """Whom a typed agent's model handed to. Its answer has only the value, so the trace is read."""
    span = result.trace
    while span.children and (last := span.children[-1]).kind == "pattern":
        if last.answer != result.answer:
            break
        span = last  # the agent inside a wrapper
    replies = [each.answer for each in span.children if each.kind in ("model", "around_model")]
    lines = [*re.findall(_HANDOFF_IN_FIELD, result.answer), *replies] if replies else []
    return next(filter(None, (_read(line, names)[1] for line in reversed(lines))), None)


def _unfinished(
    steps: StepLog, work: list[tuple[str, str]], reason: str, why: str, best_effort: bool = False
) -> PatternResult:
    if answer := "\n\n".join(dict.fromkeys(text for _, text in work if text)):
        return steps.unfinished(answer, reason, why, best_effort)
    return steps.failed(why, stop_reason=reason)
