"""Acting at a chosen point of a run: at a statement of the store, or where Ctrl-C can land."""

import contextlib
import itertools
import sys
import threading


@contextlib.contextmanager
def watching(counts, number=None, act=None):
    """Call `act` at the `number`th profiler event that `counts`. Yields a count of those."""
    counter = itertools.count()

    def profile(frame, event, argument):
        if counts(frame, event, argument) and next(counter) == number:
            act()

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield counter
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def touches_store(frame, event, argument):
    """Just before and just after each statement."""
    if event in ("c_call", "c_return"):
        return getattr(argument, "__qualname__", "") == "Connection.execute"
    return frame.f_code.co_qualname == "Connection.execute" and event in ("call", "return")


def takes_signals(frame, event, argument):
    """Where Python looks for a signal: as a function begins, and after a built-in has returned."""
    in_library = frame.f_globals.get("__name__", "").startswith(("brain.", "contextlib"))
    is_main = threading.current_thread() is threading.main_thread()
    return event in ("call", "c_return") and in_library and is_main


def press_ctrl_c():
    raise KeyboardInterrupt
