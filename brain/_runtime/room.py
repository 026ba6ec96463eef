"""How many threads the branches of a run may have."""

from __future__ import annotations

import functools
import os
import sys
import threading

MAX_THREADS = 1024
_PER_THREAD = 72 << 20  # bytes of address space: a stack, and the heap that glibc sets aside


def thread_room() -> threading.Semaphore:
    """A run's own room. Under `ulimit -v`, one for the whole process, in a third of the limit."""
    if sys.platform != "win32":
        import resource

        limits = [resource.getrlimit(r)[0] for r in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        fitting = [limit // 3 // _PER_THREAD for limit in limits if limit != resource.RLIM_INFINITY]
        if fitting and min(fitting) < MAX_THREADS:
            return _shared_room(os.getpid(), min(fitting))
    return threading.Semaphore(MAX_THREADS)


@functools.cache
def _shared_room(_pid: int, threads: int) -> threading.Semaphore:
    return threading.Semaphore(threads)
