"""Where runs are kept, and looking after them there."""

from brain.stores._store import RunInfo, Store, open_store

__all__ = ["RunInfo", "Store", "open_store"]
