"""What Chat Completions and Responses ask for in the same way."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from brain._values.messages import Request
from brain.models._hosted import HostedModel
from brain.models._wire import Json

_SEARCHING = ("openai", "azure", "xai", "openrouter", "openai-compatible")
_OLDER_GPT = re.compile(r"gpt-([34]|5(?!\.[6-9]))|o\d")  # their cache has no settings, and no fee


class OpenAIStyle(HostedModel):
    """A model on one of OpenAI's two formats."""

    def _lacks(self) -> Mapping[str, str]:
        lacks, prefix = {}, self._row.prefix
        if not self._row.has_logprobs:
            lacks["logprobs"] = f"The API of {prefix} gives none. Use another provider."
        elif prefix in ("openai", "azure") and self._effort() not in (None, "none"):
            lacks["logprobs"] = (
                'It gives none while it reasons. Pass reasoning="none", to a model that allows it.'
            )
        if prefix not in _SEARCHING:
            lacks["web_search"] = f"This API of {prefix} has no search. Give the agent a tool."
        return lacks

    def _effort(self) -> str | None:
        if self.reasoning is None and self.logprobs and self._row.prefix in ("openai", "azure"):
            # Newer models reason unless told not to, and then give no logprobs.
            if "effort none" in self._refused:
                return "low"
            return None if "effort" in self._refused or self.name.startswith("gpt-4") else "none"
        return super()._effort()

    def _settings_named(self, said: str, request: Request) -> Iterator[str]:
        if "prompt_cache_options" in said or "cache_control" in said:
            yield "cache options"
        yield from super()._settings_named(said, request)

    def _caching(self, request: Request, vendor: str) -> Json:
        """Most providers cache by themselves. Newer GPT models charge for it unless told not to."""
        if "cache options" in self._refused:
            return {}
        if not self.prompt_cache:
            charges = vendor in ("openai", "azure") and not _OLDER_GPT.match(self.name)
            return {"prompt_cache_options": {"mode": "explicit"}} if charges else {}
        if vendor == "openrouter" and "anthropic/" in self.name:
            # A write costs extra, so only a conversation that is likely to go on is cached.
            goes_on = request.tools or any(turn.role == "assistant" for turn in request.messages)
            return {"cache_control": {"type": "ephemeral"}} if goes_on else {}
        return {}

    def _search_tool(self, vendor: str) -> Json:
        return {"type": "openrouter:web_search" if vendor == "openrouter" else "web_search"}
