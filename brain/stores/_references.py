"""The bytes of attachments. A store keeps each once, while a run or conversation has it.

Links between the turns of the histories that callers keep, and from runs to those turns.

Such a turn is named by a digest of itself and all before it, and links to the one before. A run
links to the turns that it had. A turn is deleted once nothing links to it, so a history lasts as
long as any of its runs.
"""

from __future__ import annotations

from collections.abc import Mapping

from brain.stores._database import Query, Rows

Files = Mapping[str, bytes]  # by their digests

FILE_TABLES = (
    "CREATE TABLE IF NOT EXISTS brain_files (digest TEXT PRIMARY KEY, data {blob} NOT NULL)",
    "CREATE TABLE IF NOT EXISTS brain_file_users "
    "(user_name TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (user_name, digest)) {small}",
    "CREATE INDEX IF NOT EXISTS brain_file_uses ON brain_file_users (digest)",
)


def add_files(query: Query, user: str, files: Files) -> None:
    """Call it in the transaction that writes what refers to them."""
    for digest, data in files.items():
        query("SELECT {lock_files}")
        query("INSERT INTO brain_file_users VALUES (?, ?) ON CONFLICT DO NOTHING", user, digest)
        if not query("SELECT 1 FROM brain_files WHERE digest = ?", digest):
            query("INSERT INTO brain_files VALUES (?, ?)", digest, data)


def release_files(query: Query, user: str) -> None:
    for (digest,) in query("SELECT digest FROM brain_file_users WHERE user_name = ?", user):
        query("SELECT {lock_files}")
        query("DELETE FROM brain_file_users WHERE user_name = ? AND digest = ?", user, digest)
        if not query("SELECT 1 FROM brain_file_users WHERE digest = ? LIMIT 1", digest):
            query("DELETE FROM brain_files WHERE digest = ?", digest)


def read_file(query: Query, digest: str) -> bytes:
    [(data,)] = query("SELECT data FROM brain_files WHERE digest = ?", digest)
    return bytes(data)


HISTORY = "\\history"  # in place of a conversation's id. `key` never gives a lone backslash.

LINK_TABLES = (
    "CREATE TABLE IF NOT EXISTS brain_links "
    "(name TEXT NOT NULL, earlier TEXT NOT NULL, PRIMARY KEY (name, earlier)) {small}",
    "CREATE INDEX IF NOT EXISTS brain_links_to ON brain_links (earlier)",
)


def history_page(query: Query, last: str, size: int) -> tuple[Rows, str]:
    """The rows of `last` and the turns before it, newest first, and the turn that comes next."""
    rows = query(
        "WITH RECURSIVE line (name, earlier, depth) AS ("
        "SELECT name, earlier, 1 FROM brain_links WHERE name = ? UNION ALL "
        "SELECT l.name, l.earlier, depth + 1 FROM line JOIN brain_links l ON l.name = line.earlier "
        "WHERE depth < ?) "
        "SELECT number, place, body, earlier FROM line CROSS JOIN brain_turns "
        "WHERE conversation = ? AND place = name ORDER BY depth",
        *(last, size, HISTORY),
    )
    return [row[:3] for row in rows], rows[-1][3] if rows else ""


def release_histories(query: Query, run_keys: list[str]) -> None:
    """Delete the turns that only these runs had. Call it in the transaction that deletes them."""
    if not query("SELECT 1 FROM brain_formats WHERE name = 'conversations' AND version >= 3"):
        return
    query("SELECT {lock_turns}", "")
    unused = [f"run {run}" for run in run_keys]
    while unused:
        name = unused.pop()
        before = query("SELECT earlier FROM brain_links WHERE name = ?", name)
        query("DELETE FROM brain_links WHERE name = ?", name)
        query("DELETE FROM brain_turns WHERE conversation = ? AND place = ?", HISTORY, name)
        release_files(query, f"history {name}")
        sql = "SELECT 1 FROM brain_links WHERE earlier = ? LIMIT 1"
        unused += [earlier for (earlier,) in before if not query(sql, earlier)]
