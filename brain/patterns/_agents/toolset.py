"""Which tools an agent's model is shown in one run, and how it finds the deferred ones."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from brain.patterns._agents.ranking import best_matches
from brain.tools import Tool

Toolbox = Mapping[str, Tool[..., Any]]

_MOST_FOUND = 5  # by one search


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
