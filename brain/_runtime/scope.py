"""What the Runners above a piece of work have put in force."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from brain._runtime.budget import Meter
from brain._runtime.events import Listener
from brain._runtime.halts import Stop
from brain._runtime.origin import BatchRow, Origin

Permit = Callable[[str, dict[str, Any]], str]

MAX_DEPTH = 64


@attrs.define(eq=False, repr=False)
class Scope:
    """Never changed. Each tuple runs from the outermost to the innermost."""

    meters: tuple[Meter, ...] = ()
    listeners: tuple[Listener, ...] = ()
    permits: tuple[Permit, ...] = ()
    slots: tuple[threading.Semaphore, ...] = ()
    context: Any = None
    max_depth: int | None = None
    threads: threading.Semaphore | None = None  # one for each worker thread that may yet start
    variant: str = ""  # tells apart the runs that a batch makes of one task
    around_model: tuple[Callable[..., Any], ...] = ()
    around_tool: tuple[Callable[..., Any], ...] = ()
    cache: Any = None  # the innermost
    batch_row: BatchRow | None = None  # likewise
    origin: Origin | None = None  # what a server knows of a run that it starts

    def narrowed(self, inner: Scope) -> Scope:
        return Scope(
            self.meters + inner.meters,
            self.listeners + tuple(new for new in inner.listeners if new not in self.listeners),
            self.permits + inner.permits,
            self.slots + inner.slots,
            self.context if inner.context is None else inner.context,
            inner.max_depth or self.max_depth,
            inner.threads or self.threads,
            self.variant + inner.variant,
            self.around_model + inner.around_model,
            self.around_tool + inner.around_tool,
            inner.cache or self.cache,
            inner.batch_row or self.batch_row,
        )

    def stopped(self, in_flight: bool = False) -> Stop | None:
        """The outermost stop. A spent budget does not concern a call that is `in_flight`."""
        for meter in self.meters:
            if meter.deadline is not None:
                meter.check_clock()
            if meter.stopped is not None and not (in_flight and meter.stopped.reason == "budget"):
                return meter.stopped.again()
        return None

    def time_left(self) -> float | None:
        times = (meter.time_left() for meter in self.meters)
        return min((left for left in times if left is not None), default=None)

    def shared_locks(self) -> contextlib.AbstractContextManager[object]:
        """Hold the meters that other runs add to as well."""
        if not (locks := [m.shared_lock for m in self.meters if m.shared_lock is not None]):
            return contextlib.nullcontext()
        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            return held.pop_all()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Have `wake` called, from any thread, if this work is cancelled meanwhile."""
        for meter in self.meters:
            meter.wakers.add(wake)
        try:
            yield
        finally:
            for meter in self.meters:
                meter.wakers.discard(wake)
