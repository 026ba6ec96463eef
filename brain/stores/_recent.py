"""What this process remembers of stored runs that may go on."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from typing import Any

from brain._runtime.record import Record


class Recent:
    """The newest few, since another process may finish a run and never say so."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[tuple[object, ...], Any] = OrderedDict()

    def put(self, record: Record, value: Any) -> None:
        self._values[_key(record)] = value
        with contextlib.suppress(KeyError):  # other threads take values meanwhile
            self._values.move_to_end(_key(record))
            while len(self._values) > self._most:
                self._values.popitem(last=False)

    def get(self, record: Record) -> Any:
        return self._values.get(_key(record))

    def take(self, record: Record) -> Any:
        return self._values.pop(_key(record), None)


def _key(record: Record) -> tuple[object, ...]:
    return os.getpid(), record.store, record.id, record.birth


CONTEXTS = Recent(1024)
TREES = Recent(16)  # of runs that paused at a bookmark, so that their journals are not read again
