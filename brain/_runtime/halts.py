"""What unwinds a run from the inside. Neither is an `Exception`, so handlers let them by."""

from __future__ import annotations


class Halt(BaseException):
    """Ends the work in progress without failing it, so that a resume can go on from there."""

    reason: str
    cause: Exception | None = None


class Pause(Halt):
    """One line of work waits for a person. Its sibling branches go on."""

    reason = "suspended"


class Stop(Halt):
    """No new work may start below the owner of `meter`."""

    def __init__(
        self, meter: object, reason: str, message: str, cause: Exception | None = None
    ) -> None:
        super().__init__(message)
        self.meter = meter
        self.reason = reason
        self.cause = cause

    def again(self) -> Stop:
        """A copy to raise, since threads must not share one traceback."""
        return Stop(self.meter, self.reason, str(self), self.cause)
