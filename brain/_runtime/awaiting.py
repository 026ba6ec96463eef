"""Awaiting what a user's async function gave, from the run's synchronous code."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from brain._runtime.frame import current_frame
from brain._runtime.threads import POLL, StandIn, in_thread

R = TypeVar("R")

_CALLER: ContextVar[AsyncCaller | None] = ContextVar("brain_async_caller", default=None)


def resolved(value: Any) -> Any:
    """`value`, awaited if it came from an async function. Works inside a running loop too."""
    if type(value) is str or not isinstance(value, Awaitable):
        return value
    if (caller := _CALLER.get()) is not None and not caller.loop.is_closed():
        return caller.wait_for(value)
    import asyncio

    async def wait() -> Any:
        return await value

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return in_thread(lambda: asyncio.run(wait()))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(wait())


class AsyncCaller:
    """A task that awaits work in another thread. That work's async functions run on its loop,
    since the caller's connections and queues serve no other.

    Attributes:
        lent: What is being awaited there. Any of it may be blocking the loop.
    """

    def __init__(self) -> None:
        import asyncio

        self.loop = asyncio.get_running_loop()
        self.lent: set[object] = set()

    def do(self, work: Callable[..., R], *arguments: Any) -> R:
        """Called in the other thread, which has a context of its own."""
        _CALLER.set(self)
        return work(*arguments)

    def wait_for(self, awaitable: Awaitable[R]) -> R:
        """It is cancelled if the run is stopped meanwhile."""
        import asyncio
        import concurrent.futures

        frame, stand_in = current_frame(), StandIn()

        async def wait() -> R:
            _CALLER.set(None)  # synchronous work in there blocks the loop, so cannot wait for it
            stand_in.take_over()
            return await awaitable

        self.lent.add(stand_in)
        future = asyncio.run_coroutine_threadsafe(wait(), self.loop)
        try:
            while not (concurrent.futures.wait([future], POLL).done or future.done()):
                if frame is not None:
                    frame.check(in_flight=True)
                if self.loop.is_closed():
                    future.cancel()
        except BaseException:
            stand_in.abandon()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                future.cancel()
            raise
        finally:
            self.lent.discard(stand_in)
        stand_in.hand_back()
        if future.cancelled() and frame is not None:  # as when the loop shuts down
            raise frame.run.meter.stop("cancelled", "The caller cancelled the run.")
        return future.result()
