"""The ledger of a run's effects."""

from __future__ import annotations

from brain._runtime.frame import Frame
from brain._values.plain import digest


def idempotency_key(frame: Frame) -> str:
    return digest(frame.run.id, frame.place)
