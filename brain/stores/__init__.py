"""Stores: runs and conversations in SQLite or PostgreSQL.

A stored run is one row, with its status and owner (`_run_tables.py`), and a journal of JSON entries
that only grows (`_entries.py`). `_journal.py` writes a run as it goes, and `_stored_run.py` reads
it back. Other processes send it events and decisions through its inbox (`_inbox.py`).
"""

from brain.stores._store import RunInfo, Store, open_store

__all__ = ["RunInfo", "Store", "open_store"]
