"""The bytes of attachments. A store keeps each once, while a run or conversation has it."""

from __future__ import annotations

from collections.abc import Mapping

from brain.stores._database import Query

Files = Mapping[str, bytes]  # by their digests

STATEMENTS = (
    "CREATE TABLE IF NOT EXISTS brain_files (digest TEXT PRIMARY KEY, data {blob} NOT NULL)",
    "CREATE TABLE IF NOT EXISTS brain_file_users "
    "(user_name TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (user_name, digest)) {small}",
    "CREATE INDEX IF NOT EXISTS brain_file_uses ON brain_file_users (digest)",
)


def keep(query: Query, user: str, files: Files) -> None:
    """Call it in the transaction that writes what refers to them."""
    for digest, data in files.items():
        query("SELECT {lock_files}")
        query("INSERT INTO brain_file_users VALUES (?, ?) ON CONFLICT DO NOTHING", user, digest)
        if not query("SELECT 1 FROM brain_files WHERE digest = ?", digest):
            query("INSERT INTO brain_files VALUES (?, ?)", digest, data)


def let_go(query: Query, user: str) -> None:
    for (digest,) in query("SELECT digest FROM brain_file_users WHERE user_name = ?", user):
        query("SELECT {lock_files}")
        query("DELETE FROM brain_file_users WHERE user_name = ? AND digest = ?", user, digest)
        if not query("SELECT 1 FROM brain_file_users WHERE digest = ? LIMIT 1", digest):
            query("DELETE FROM brain_files WHERE digest = ?", digest)


def fetch(query: Query, digest: str) -> bytes:
    [(data,)] = query("SELECT data FROM brain_files WHERE digest = ?", digest)
    return bytes(data)
