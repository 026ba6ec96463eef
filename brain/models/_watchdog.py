"""Ending an HTTP exchange from outside. A socket's timeout cannot: each byte starts it again."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Any

from brain._runtime.frame import Scope

_TICK = 0.05
_IDLE_TICKS = 20


class Watch:
    """While entered, shuts the socket when patience runs out, or the run is stopped."""

    def __init__(self, patience: float, scope: Scope | None) -> None:
        self.fired = False
        self._scope = scope
        self._connection: Any = None
        self._socket: Any = None
        self.allow(patience)

    def allow(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds

    def hold(self, connection: Any) -> None:
        """Note the socket too: a connection forgets it once the server says that it will close."""
        connection.watch = self
        self._connection, self._socket = connection, connection.sock
        if self.fired:
            raise ConnectionAbortedError("The call was abandoned.")

    def fire(self) -> None:
        self.fired = True
        connection = self._connection
        if connection is not None and connection.watch is self:  # else another call has it
            wrapped = connection.sock or self._socket
            with contextlib.suppress(OSError, TypeError):
                # The plain method, as that of a TLS socket is not safe beside a reader.
                socket.socket.shutdown(getattr(wrapped, "socket", wrapped), socket.SHUT_RDWR)

    def look(self, now: float) -> None:
        scope = self._scope
        if now > self._due or (scope is not None and scope.time_left() == 0):
            self.fire()

    def __enter__(self) -> Watch:
        _dog.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _dog.watches.discard(self)
        self._connection = self._socket = self._scope = None


class _Dog:
    """One thread for all exchanges, which lives only while there are some."""

    def __init__(self) -> None:
        self.watches: set[Watch] = set()
        self._lock = threading.Lock()
        self._awake = False

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self._awake:
                threading.Thread(target=self._patrol, name="brain-watchdog", daemon=True).start()
                self._awake = True
            self.watches.add(watch)

    def _patrol(self) -> None:
        idle, clock = 0, threading.Event()
        while True:
            clock.wait(_TICK)
            with self._lock:
                watches = list(self.watches)
                idle = 0 if watches else idle + 1
                if idle > _IDLE_TICKS:
                    self._awake = False
                    return
            now = time.monotonic()
            for watch in watches:
                watch.look(now)


_dog = _Dog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Dog.__init__(_dog))
