"""Links between the turns of the histories that callers keep, and from runs to those turns.

Such a turn is named by a digest of itself and all before it, and links to the one before. A run
links to the turns that it had. A turn is deleted once nothing links to it, so a history lasts as
long as any of its runs.
"""

from __future__ import annotations

from collections.abc import Iterable

from brain.stores import _attachments
from brain.stores._database import Query, Rows, key

NAME = "\\history"  # in place of a conversation's id. `key` never gives a lone backslash.

STATEMENTS = (
    "CREATE TABLE IF NOT EXISTS brain_links "
    "(name TEXT NOT NULL, earlier TEXT NOT NULL, PRIMARY KEY (name, earlier)) {small}",
    "CREATE INDEX IF NOT EXISTS brain_links_to ON brain_links (earlier)",
)


def link(query: Query, links: Iterable[tuple[str, str]]) -> None:
    for name, earlier in links:
        query("INSERT INTO brain_links VALUES (?, ?) ON CONFLICT DO NOTHING", key(name), earlier)


def page(query: Query, last: str, size: int) -> tuple[Rows, str]:
    """The rows of `last` and the turns before it, newest first, and the turn that comes next."""
    rows = query(
        "WITH RECURSIVE line (name, earlier, depth) AS ("
        "SELECT name, earlier, 1 FROM brain_links WHERE name = ? UNION ALL "
        "SELECT l.name, l.earlier, depth + 1 FROM line JOIN brain_links l ON l.name = line.earlier "
        "WHERE depth < ?) "
        "SELECT number, place, body, earlier FROM line CROSS JOIN brain_turns "
        "WHERE conversation = ? AND place = name ORDER BY depth",
        *(last, size, NAME),
    )
    return [row[:3] for row in rows], rows[-1][3] if rows else ""


def let_go(query: Query, run_keys: list[str]) -> None:
    """Delete the turns that only these runs had. Call it in the transaction that deletes them."""
    if not query("SELECT 1 FROM brain_formats WHERE name = 'conversations' AND version >= 3"):
        return
    query("SELECT {lock_turns}", "")
    unused = [f"run {run}" for run in run_keys]
    while unused:
        name = unused.pop()
        before = query("SELECT earlier FROM brain_links WHERE name = ?", name)
        query("DELETE FROM brain_links WHERE name = ?", name)
        query("DELETE FROM brain_turns WHERE conversation = ? AND place = ?", NAME, name)
        _attachments.let_go(query, f"history {name}")
        sql = "SELECT 1 FROM brain_links WHERE earlier = ? LIMIT 1"
        unused += [earlier for (earlier,) in before if not query(sql, earlier)]
