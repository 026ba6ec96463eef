"""How many threads the branches of a run may have."""

from __future__ import annotations

import sys
from collections.abc import Callable

MAX_THREADS = 1024


def space_check() -> Callable[[], bool]:
    """Says whether another thread fits. Under `ulimit -v` or `-d`, a third is left for the work.

    Each thread sets aside up to 72 MB of address space, for its stack and its heap.
    """
    if sys.platform != "linux":
        return lambda: True
    import resource

    columns = {0: resource.RLIMIT_AS, 5: resource.RLIMIT_DATA}  # of /proc/self/statm
    limits = {n: most for n, kind in columns.items() if (most := resource.getrlimit(kind)[0]) > 0}

    def fits() -> bool:
        try:
            with open("/proc/self/statm", "rb") as file:
                pages = file.read().split()
        except OSError:
            return False
        return all(
            int(pages[n]) * resource.getpagesize() < most * 2 / 3 for n, most in limits.items()
        )

    return fits if limits else lambda: True
