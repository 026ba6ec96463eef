"""The tools that an agent's model is shown in one run, with the two that the loop adds.

`search_tools` finds the agent's deferred tools. `read_result` reads the `Shelf`, which keeps each
result, so that one which has left the prompt to save room is not lost.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from brain.authoring import Attachment, Message, ToolCall, clip, to_text
from brain.errors import ToolError
from brain.patterns._examples import best_matches
from brain.tools import Tool

Toolbox = Mapping[str, Tool[..., Any]]

_MOST_FOUND = 5  # by one search
_NOTE = "\n[Set aside to save room. {reader}(number={number}) has all {length:,} characters.]"
_NOTED = re.compile(r"\n\[Set aside to save room\. \w+\(number=(\d+)\) has all [\d,]+ [a-z]+\.\]\Z")
_FILE_NOTE = "\n[{name} is set aside to save room. {reader}(number={number}) has it.]"


class Toolset:
    """An agent's tools in one run.

    Attributes:
        own: All that the agent was given.
        shown: Those that the model may call. It only grows, and at its end, so that the start of
            a prompt stays the same for the provider's cache.
        search: The tool that finds deferred ones, if there are any.
    """

    def __init__(self, own: Toolbox) -> None:
        self.own = own
        self.shown = {name: tool for name, tool in own.items() if not tool.defer}
        self.search: Tool[..., str] | None = None
        if len(self.shown) < len(own):
            self.search = Tool(self._search, name=self.free_name("search_tools"), idempotent=True)
            self.shown[self.search.name] = self.search

    def free_name(self, name: str) -> str:
        """A name for a tool of the loop's, which none of the agent's own has."""
        while name in self.own:
            name += "_"
        return name

    def found_by(self, tool_name: str, result: str) -> list[Tool[..., Any]]:
        """The tools that a call has found. They are read from its result, which a resume has."""
        is_search = self.search is not None and tool_name == self.search.name
        names = re.findall(r"`([\w-]+)`", result) if is_search else ()
        return [self.own[name] for name in names if name in self.own]

    def offer(self, *tools: Tool[..., Any]) -> None:
        """Let the model call these from now on."""
        self.shown |= {tool.name: tool for tool in tools}

    def offer_known(self, messages: Iterable[Message]) -> None:
        """Offer the deferred tools that the model sees itself find or call in earlier turns."""
        names: dict[str | None, str] = {}
        for message in messages:
            names |= {call.id: call.name for call in message.tool_calls}
            self.offer(*self.found_by(names.get(message.tool_call_id, ""), message.text))
            self.offer(*(self.own[c.name] for c in message.tool_calls if c.name in self.own))

    def _search(self, query: str) -> str:
        """Find more tools. Most of those that you have are shown only once you have found them.

        Args:
            query: What you need to do, in a few words, or the name of a tool.
        """
        deferred = [tool for tool in self.own.values() if tool.defer]
        places = best_matches(tuple(map(_searched_text, deferred)), query, _MOST_FOUND)
        named = [tool.name for tool in deferred if tool.name == query.strip()]
        found = [*dict.fromkeys(named + [deferred[place].name for place in places])][:_MOST_FOUND]
        if not found:
            return "No tool matches. Try other words."
        return f"You can now call {', '.join(f'`{name}`' for name in found)}."


def _searched_text(tool: Tool[..., Any]) -> str:
    parameters = tool.schema.get("properties", {}).items()
    about = (f"{n} {p.get('description', '')}" if isinstance(p, dict) else n for n, p in parameters)
    return "\n".join([tool.name, tool.description, *about])


class Shelf:
    """The results of one run, numbered from 1, and the tool called `name` that reads them."""

    def __init__(self, name: str) -> None:
        self._results: list[tuple[ToolCall, Message]] = []
        # By `id`, since providers repeat their call ids. Holding a message keeps its `id` unique.
        self._numbers: dict[int, tuple[int, Message]] = {}
        self.name = name
        self.page = 4000  # characters

    def __len__(self) -> int:
        return len(self._results)

    def add(self, call: ToolCall, result: Message) -> int:
        """Keep a result, and give its number."""
        self._results.append((call, result))
        self._numbers[id(result)] = len(self), result
        return len(self)

    def number_of(self, message: Message) -> int:
        """The number of the result that a message is, or is a part of. 0 if there is none."""
        if known := self._numbers.get(id(message)):
            return known[0]
        noted = _NOTED.search(message.text[-200:]) if message.role != "assistant" else None
        return int(noted[1]) if noted and int(noted[1]) <= len(self) else 0

    def set_aside(self, message: Message, keep: int = 120) -> Message:
        """The start of a result and how to read the rest, where that is shorter."""
        if not (number := self.number_of(message)):
            return message
        text = self._results[number - 1][1].text
        note = _NOTE.format(reader=self.name, number=number, length=len(text))
        brief = attrs.evolve(message, text=text[:keep] + note, attachments=())
        return min(message, brief, key=Message.estimated_tokens)

    def without_files(self, message: Message, count: int) -> Message:
        """A result without its first attachments. Each can then be read by itself."""
        number, notes = self.number_of(message), ""
        for file in message.attachments[:count]:
            name = file.name or file.media_type
            alone = Message("tool", name, attachments=[file])
            own = self.add(self._results[number - 1][0], alone)
            notes += _FILE_NOTE.format(name=name, reader=self.name, number=own)
        rest = message.attachments[count:]
        brief = attrs.evolve(message, text=message.text + notes, attachments=rest)
        self._numbers[id(brief)] = number, brief
        return brief

    @functools.cached_property
    def tool(self) -> Tool[..., Any]:
        return Tool(self._read, name=self.name, idempotent=True)

    def _read(
        self, number: int = 0, find: str = "", start: int = 0
    ) -> str | list[str | Attachment]:
        """Read an earlier tool result again. With no number, list the results.

        Args:
            find: Show only the places that have this text.
            start: The character to begin at.
        """
        if not 0 <= number <= len(self):
            raise ToolError(f"There is no result {number}. They go from 1 to {len(self)}.")
        files: tuple[Attachment, ...] = ()
        if find:
            numbers = [number] if number else range(1, len(self) + 1)
            text = "\n".join(line for each in numbers for line in self._places(each, find))
            text = text or f"Nothing has {find!r}."
        elif number:
            result = self._results[number - 1][1]
            text, files = result.text, result.attachments
        else:
            text = "\n".join(f"{n}: {_brief(call)}" for n, (call, _) in enumerate(self._results, 1))
        if not 0 <= start <= len(text):
            raise ToolError(f"start must be from 0 to {len(text)}.")
        end = start + self.page
        page = text[start:end] + (f"\n[There is more at start={end}.]" if end < len(text) else "")
        return [page, *files] if files and not start else page

    def _places(self, number: int, find: str) -> list[str]:
        made, result = self._results[number - 1]
        if made.name == self.name:  # it only repeats another
            return []
        call, lines, shown = _brief(made), [], 0
        for match in re.finditer(re.escape(find), result.text, re.IGNORECASE):
            if match.end() > shown:
                start, shown = max(0, match.start() - 100), match.end() + 200
                lines.append(f"{number}: {call}, from {start}: {result.text[start:shown]}")
            if len(lines) * 100 > self.page:
                return [*lines, f"{number}: later places are not shown."]
        return lines or ([f"{number}: {call}"] if find.lower() in call.lower() else [])


def _brief(call: ToolCall) -> str:
    return f"{call.name}({clip(to_text(call.arguments), 80)})"
