"""Experts around a shared board (Erman et al., 1980, "Hearsay-II")."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    Converted,
    DeclaredPattern,
    Handover,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    checks,
    declared,
    setting,
)
from brain.parsing import parse_choice
from brain.patterns._agents.actions import LISTED_OR_QUOTED, points_back
from brain.patterns._children import OptionalChild, TeamLike, roster, team, transcript

CONTRIBUTE = """\
Problem:
{task}
{board}
You are {name}. Add what you can that is not on the board yet. If it has all that is needed, \
give the whole answer. If you have nothing to add, reply with the one word PASS."""

CONTROL = """\
Problem:
{task}
{board}
The experts:
{experts}

Reply with the name of the expert who should work next, and nothing else. \
If the board already solves the problem, reply with "SOLVED: " and the answer instead."""

_PASS = r"[\W_]*PASS[\W_]*|\s*"
_SOLVED = r"(?im)^[^\w\n]*(?:solved|done)[*`.! ]*(?:$|:[* ]*(?P<answer>(?s:.*)))"
_DENIAL = r"(?i)\W*(?:no|false|not yet)\W*(?:\n.*)*"


@declared
class Blackboard(DeclaredPattern):
    """Experts add to a shared board until the problem is solved.

    It ends as `condition`, or as `max_rounds`, which is not ok. The answer is the controller's, if
    it gave one, and else the latest entry. `metadata["board"]` lists the entries, as dicts of
    `expert` and `text`. A reply that is `PASS`, or is on the board already, adds nothing.

    If the board stays empty, the run is `stuck`. If the controller only points back, as in `SOLVED:
    see above`, the answer starts with the latest entry and the rest of its reply.

    Args:
        experts: A list, `{name: child}` or `{name: (child, description)}`.
        controller: Replies each round with the next expert's name, `SOLVED` or `SOLVED: answer`.
            A function gets the task and the board, and a pattern `controller_prompt`. An unclear
            reply means the next expert in turn. Without a controller every expert has a turn in
            each round, until a round adds nothing.
        max_rounds: The most rounds, with the one that finds the work done.
        best_effort: Makes reaching `max_rounds` ok.
        prompt: An expert's task, with `{name}`, `{task}` and `{board}`.
        controller_prompt: With `{task}`, `{board}` and `{experts}`.

    >>> experts = {"dates": lambda task: "It is from 1974.", "places": lambda task: "It is Swiss."}
    >>> board = Blackboard(experts, lambda seen: "SOLVED" if "Swiss" in seen else "places")
    >>> result = board.run("Where is the bridge?")
    >>> result.answer, result.stop_reason
    ('It is Swiss.', 'condition')
    """

    experts: Converted[TeamLike, list[Child]] = setting(team)
    controller: OptionalChild = setting(Child, default=None, optional=True)
    _: KW_ONLY
    max_rounds: int = setting(checks.whole_number, default=5)
    best_effort: bool = False
    prompt: Prompt = setting(Prompt, "name", "task", "board", default=CONTRIBUTE)
    controller_prompt: Prompt = setting(Prompt, "task", "board", "experts", default=CONTROL)

    def settings_changed(self, names: Collection[str]) -> None:
        checks.at_least_one("Blackboard", "expert", self.experts)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("blackboard_steps", **kwargs)
        board: list[dict[str, str]] = []
        steps.metadata["board"] = board
        latest, turn = PatternResult(), self.experts
        for round in range(1, self.max_rounds + 1):
            if self.controller is not None:
                case = self._case(self.controller, task, board)
                verdict = steps.need(self.controller, case, round=round)
                if board and (answer := self._solution(verdict.answer, latest.answer)) is not None:
                    return steps.finish(answer or latest, "condition")
                turn = [self._next(verdict.answer, after=turn[-1])]
            size = len(board)
            for expert in turn:
                brief = self.prompt.fill(name=expert.name, task=task, board=_shown(board))
                result = steps.need(expert, brief, round=round, handover=Handover(task))
                text = result.answer.strip()
                if not re.fullmatch(_PASS, text) and all(text != e["text"] for e in board):
                    board.append({"expert": expert.name, "text": text})
                    latest = result
            if self.controller is None and len(board) == size:
                if board:
                    return steps.finish(latest, "condition")
                break
        if not board:
            return steps.failed("No expert had anything to add.", stop_reason="stuck")
        still = "The problem was not solved" if self.controller else "The board was still growing"
        why = f"{still} after max_rounds={self.max_rounds}."
        return steps.unfinished(latest, "max_rounds", why, self.best_effort)

    def draw_flow(self, pen: Pen) -> Part:
        chooser = board = pen.node("board")
        if self.controller is not None:
            chooser = pen.chain(board, pen.child(self.controller))
        for expert in map(pen.child, self.experts):
            pen.link(chooser, expert, dashed=self.controller is not None)
            pen.link(expert, board)
        return chooser

    def _case(self, controller: Child, task: str, board: list[dict[str, str]]) -> str:
        if controller.is_function:
            return f"{task}\n{_shown(board)}".rstrip()
        experts = roster(self.experts)
        return self.controller_prompt.fill(task=task, board=_shown(board), experts=experts)

    def _solution(self, reply: str, latest: str) -> str | None:
        """The answer, which may be empty, if the reply opens or closes by calling it solved."""
        reply = reply.strip()
        before, _, last = reply.rpartition("\n")
        if found := re.match(_SOLVED, reply):
            before = ""
        elif not LISTED_OR_QUOTED.match(last):  # "- Done: the dates" reports on progress
            found = re.match(_SOLVED, last)
        if not found or any(reply == expert.name for expert in self.experts):
            return None
        answer = (found["answer"] or "").strip()
        if re.fullmatch(_DENIAL, answer):
            return None
        if points_back(answer):  # to the controller's own text, or to the board's
            return "\n\n".join(filter(None, [latest, before.strip(), answer]))
        return answer

    def _next(self, reply: str, after: Child) -> Child:
        names = [expert.name for expert in self.experts]
        name = parse_choice(reply, names)
        place = names.index(name) if name else (names.index(after.name) + 1) % len(names)
        return self.experts[place]


def _shown(board: list[dict[str, str]]) -> str:
    return transcript("The shared board", ((entry["expert"], entry["text"]) for entry in board))
