"""One piece of a model's code as a step of the run, with its tool calls below it."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from brain.authoring import (
    Attachment,
    BasePattern,
    Bookmark,
    Message,
    PatternResult,
    ToolCall,
    clip,
    current_run,
    to_text,
)
from brain.errors import RejectedError
from brain.patterns._sandbox import Answer, Sandbox, Stopped
from brain.tools import Tool

_LISTED = 20  # calls that the model is reminded of when its code is stopped
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_TYPES |= {"array": "list", "object": "dict"}

Functions = Mapping[str, Tool[..., Any]]
Script = tuple[str, float, list[Answer]]  # code, its clock, and what each of its calls gave


class CodeStep(BasePattern):
    """Runs its task as Python. Its answer is what the model is told.

    A resume does not enter a finished step, so the variables are made again when a later step needs
    them: `behind` has the code that `sandbox` has not seen, with the answers that it got.
    """

    def __init__(
        self, tools: Functions, sandbox: Sandbox, behind: list[Script], now: float, max_calls: int
    ) -> None:
        super().__init__(name="code")
        self._tools, self._now, self._max_calls = tools, now, max_calls
        self._start = sandbox, behind
        self.left: Sandbox | None = None  # once it has run in this process
        self._answers: list[Answer] = []
        self._made: list[str] = []
        self._printed: list[str] = []
        self._files: list[Attachment] = []
        self.history: Sequence[Message] | None = None  # in a chat, what its tools may read

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        bookmark, (sandbox, behind) = Bookmark(), self._start
        if self.history is not None:
            current_run().history = self.history
        try:
            for script in behind:
                sandbox = _replayed(sandbox, *script)
        except Stopped as why:
            raise RuntimeError(f"The variables of earlier code could not be made: {why}") from None
        answers: list[Answer] | None = self._answers
        try:
            sandbox, error = sandbox.run(
                task, self._now, self._call, self._printed, lambda: bookmark.next_step is not None
            )
        except Stopped as why:
            answers, error = None, self._stopped(why)
        self.left = sandbox
        told = "\n".join(filter(None, ["".join(self._printed).rstrip(), error]))
        value = {"answers": answers, "files": self._files}
        return PatternResult(told, ok=error is None, error=error, value=value)

    def _stopped(self, why: Stopped) -> str:
        lines = [f"The code was stopped. {why} The variables are as they were before it."]
        if made := self._made:
            lines += [f"Its tool calls, {len(made)} in all, were made and still stand:"]
            lines += ["..."] * (len(made) > _LISTED) + made[-_LISTED:]
        return "\n".join(lines)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if len(self._answers) == self._max_calls:
            raise Stopped(f"It called tools more than {self._max_calls:,} times.")
        try:
            call = ToolCall(self._tools[name].name, _by_name(name, self._tools[name], args, kwargs))
        except (TypeError, ValueError) as error:
            self._answers.append({"exc_type": "TypeError", "message": str(error)})
        else:
            self._answers.append(self._make(name, call))
        return self._answers[-1]

    def _make(self, name: str, call: ToolCall) -> Answer:
        try:
            made, message, value = self._tools[name].evaluate(call)
        except RejectedError as error:
            raise Stopped(f"{str(error).removesuffix('.')}.") from None
        if made.arguments != call.arguments:
            change = f"(A person changed the arguments of {name} to {to_text(made.arguments)}.)\n"
            self._printed.append(change)
        self._files += message.attachments
        self._made.append(f"{name}({clip(to_text(made.arguments))}): {clip(message.text)}")
        if message.is_error:
            return {"exc_type": "RuntimeError", "message": message.text.removeprefix("Error: ")}
        return {"return_value": value}


def _replayed(sandbox: Sandbox, code: str, now: float, answers: list[Answer]) -> Sandbox:
    left, changed = answers[::-1], Stopped("It now makes other calls. Have the tools changed?")

    def call(*_: Any) -> Answer:
        if not left:
            raise changed
        return left.pop()

    sandbox, _ = sandbox.run(code, now, call, [], lambda: True)
    if left:
        raise changed
    return sandbox


def _by_name(
    name: str, tool: Tool[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments as the JSON object that a model would have sent."""
    names = list(tool.schema.get("properties", ()))
    if len(args) > len(names):
        raise TypeError(f"{name}({', '.join(names)}) was given {len(args)} positional arguments.")
    given = dict(zip(names, args, strict=False))
    if twice := sorted(given.keys() & kwargs.keys()):
        raise TypeError(f"{name}() was given {twice[0]!r} twice.")
    return json.loads(to_text(given | kwargs))  # type: ignore[no-any-return]


def functions(tools: Functions) -> Functions:
    """The tools under names that Python can call: `get-page` is `get_page`."""
    named: dict[str, Tool[..., Any]] = {}
    for tool in tools.values():
        name = re.sub(r"-|^(?=\d)", "_", tool.name)
        while keyword.iskeyword(name) or name in named or (name != tool.name and name in tools):
            name += "_"
        named[name] = tool
    return named


def stub(name: str, tool: Tool[..., Any]) -> str:
    """The tool as a Python signature. What a hint cannot say of a parameter follows as JSON."""
    parameters, notes = [], [tool.description] if tool.description else []
    for each, schema in tool.schema.get("properties", {}).items():
        rest = dict(schema) if isinstance(schema, dict) else {}
        hint = f": {_TYPES[rest.pop('type')]}" if str(rest.get("type")) in _TYPES else ""
        optional = each not in tool.schema.get("required", ())
        parameters.append(each + hint + f" = {rest.pop('default', None)!r}" * optional)
        if rest:
            notes.append(
                f"{each}: {rest['description'] if [*rest] == ['description'] else to_text(rest)}"
            )
    gives = getattr(tool.function, "__annotations__", {}).get("return")
    arrow = "" if gives is None else f" -> {gives.__name__ if type(gives) is type else gives}"
    body = "\n".join(notes).replace("\n", "\n    ")
    return f'def {name}({", ".join(parameters)}){arrow}:\n    """{body}"""'
