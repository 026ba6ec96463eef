"""Who owns a run, and whether that process is known to be dead."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys

_HELD: set[str] = set()  # the owners that this process is right now
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_HELD.clear)


def new_owner() -> str:
    """A name for one attempt: its machine, its process, when that began, and a random part."""
    owner = f"{_machine()} {os.getpid()} {_stat(os.getpid())[1]} {os.urandom(8).hex()}"
    _HELD.add(owner)
    return owner


def retire(owner: str) -> None:
    _HELD.discard(owner)


def describe(owner: str) -> str:
    machine, pid, *_ = owner.split(" ")
    return f"process {pid} on {machine.partition('/')[0]}"


def is_dead(owner: str) -> bool:
    """True only if it is certain. An owner on another machine must let its lease lapse."""
    machine, number, began, _ = owner.split(" ")
    if machine != _machine():
        return False
    pid = int(number)
    if pid == os.getpid():
        return owner not in _HELD
    state, now_began = _stat(pid)
    if state:
        return state in "ZX" or now_began != began  # not yet reaped, or its number was reused
    return not _exists(pid)


@functools.cache
def _machine() -> str:
    """Containers may share a host name and yet not see each other's processes."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        with open("/proc/sys/kernel/random/boot_id") as file:
            parts.append(file.read().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return "/".join(parts).replace(" ", "_")


def _stat(pid: int) -> tuple[str, str]:
    """A process's state and start time, where the system tells them."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return "", "-"


def _exists(pid: int) -> bool:
    if sys.platform == "win32":  # where os.kill would end it
        import _winapi

        try:
            handle = _winapi.OpenProcess(0x1000, False, pid)  # only to ask about it
        except OSError as error:
            return error.winerror != 87  # there is no such process
        try:
            return _winapi.GetExitCodeProcess(handle) == _winapi.STILL_ACTIVE
        finally:
            _winapi.CloseHandle(handle)
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
