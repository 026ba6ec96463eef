"""Tool names that every provider accepts, and that stay the same from one process to the next."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container
from typing import Protocol

from brain._values.plain import digest

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Server(Protocol):
    """An MCP server, as far as naming goes."""

    name: str


class Remote:
    """The function of an MCP server's tool. If its name clashes, the server's goes before it."""

    server: Server


def tool_name(text: str) -> str:
    """`text` as a name that every provider accepts."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_")[:64] or "tool"


def valid_names(names: list[str]) -> dict[str, str]:
    """A different valid name for each, whatever their order. A valid one stays as it is."""
    plain = {name: name if NAME.fullmatch(name) else tool_name(name) for name in names}
    counts = Counter(plain.values())
    return {
        name: made if made == name or (counts[made] == 1 and len(name) <= 64) else marked(name)
        for name, made in plain.items()
    }


def prefixed(name: str, server: Server, servers: list[Server], taken: Container[str]) -> str:
    """`files_read`, or `files_2_read` for the second of `servers` that is named `files`."""
    prefix = tool_name(server.name)
    namesakes = [each for each in servers if tool_name(each.name) == prefix]
    number = namesakes.index(server) + 1
    while True:
        made = f"{prefix}_{name}" if number == 1 else f"{prefix}_{number}_{name}"
        if len(made) > 64:
            made = marked(made)
        if made not in taken:
            return made
        number += len(namesakes)


def marked(name: str) -> str:
    """A valid name that ends in a hash of `name`, so that no other text gives the same."""
    return f"{tool_name(name)[:55]}_{digest(name)[:8]}"
