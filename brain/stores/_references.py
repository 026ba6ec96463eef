"""Data that several runs or conversations share, and that is deleted with the last of them.

Each attachment's bytes are stored once, with a row in `brain_file_users` for each run, conversation
or turn that refers to them.

Each turn of a caller's history links to the turn before it in `brain_links`, and a run links to the
turns that it had. A turn is deleted when nothing links to it, so a history lasts as long as any of
its runs.
"""

from __future__ import annotations

from collections.abc import Mapping

from brain.stores._database import Query, Rows, from_key

Files = Mapping[str, bytes]  # by their digests

FILE_TABLES = (
    "CREATE TABLE IF NOT EXISTS brain_files (digest TEXT PRIMARY KEY, data {blob} NOT NULL)",
    "CREATE TABLE IF NOT EXISTS brain_file_users "
    "(user_name TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (user_name, digest)) {small}",
    "CREATE INDEX IF NOT EXISTS brain_file_uses ON brain_file_users (digest)",
)

# In place of a conversation's id for all histories. No id equals it: `key` doubles a backslash.
HISTORY = "\\history"

LINK_TABLES = (
    "CREATE TABLE IF NOT EXISTS brain_links "
    "(name TEXT NOT NULL, earlier TEXT NOT NULL, PRIMARY KEY (name, earlier)) {small}",
    "CREATE INDEX IF NOT EXISTS brain_links_to ON brain_links (earlier)",
)


def add_files(query: Query, user: str, files: Files) -> None:
    """Store the files for `user`, such as `run 7`, in the transaction that refers to them."""
    for digest, data in files.items():
        query("SELECT {lock_files}")
        query("INSERT INTO brain_file_users VALUES (?, ?) ON CONFLICT DO NOTHING", user, digest)
        if not query("SELECT 1 FROM brain_files WHERE digest = ?", digest):
            query("INSERT INTO brain_files VALUES (?, ?)", digest, data)


def read_file(query: Query, digest: str) -> bytes:
    [(data,)] = query("SELECT data FROM brain_files WHERE digest = ?", digest)
    return bytes(data)


def release_files(query: Query, user: str) -> None:
    """Drop the references of `user`, and delete the files that nothing else refers to."""
    for (digest,) in query("SELECT digest FROM brain_file_users WHERE user_name = ?", user):
        query("SELECT {lock_files}")
        query("DELETE FROM brain_file_users WHERE user_name = ? AND digest = ?", user, digest)
        if not query("SELECT 1 FROM brain_file_users WHERE digest = ? LIMIT 1", digest):
            query("DELETE FROM brain_files WHERE digest = ?", digest)


def history_page(query: Query, last: str, size: int) -> tuple[Rows, str]:
    """Up to `size` rows of a history from `last` backwards, and the key at which to go on."""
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


def runs_with_turn(query: Query, turn: str) -> list[str]:
    """The ids of a few runs that have written a turn, or had it as the last of their history."""
    linked = "SELECT substr(name, 5) FROM brain_links WHERE earlier = ? AND name LIKE ? LIMIT 4"
    used = (
        "SELECT id FROM brain_uses JOIN brain_runs ON run = number WHERE kind = 'turn' AND name = ?"
    )
    return [from_key(id) for (id,) in query(linked, turn, "run %") + query(f"{used} LIMIT 4", turn)]


def release_histories(query: Query, run_keys: list[str]) -> None:
    """Delete the turns that only these runs link to, in the transaction that deletes the runs."""
    if not query("SELECT 1 FROM brain_formats WHERE name = 'conversations' AND version >= 3"):
        return  # this database has no table of links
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
