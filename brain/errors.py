"""Every exception that the library raises on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brain._values.usage import Usage


class BrainError(Exception):
    """The base of all the errors here."""


class ConfigError(BrainError, ValueError):
    """A wrong set-up. No pattern turns it into a failed result: it reaches the caller."""


class WrongTypeError(ConfigError, TypeError):
    """A task, a child or a return value is of the wrong type."""


class PatternError(BrainError):
    """A result is not ok. `raise_for_error()` raises it, with that result as `.result`."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ModelError(BrainError):
    """A model call failed.

    `.status` is the HTTP status, and `.usage` what the provider counted for it, if either is known.
    """

    usage: Usage | None = None

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class AuthError(ModelError):
    """The provider did not accept the key."""


class QuotaError(ModelError):
    """The account is out of credit."""


class RateLimitError(ModelError):
    """The provider asks for fewer requests."""


class ContextOverflowError(ModelError):
    """The prompt is longer than the model's context."""


class RefusalError(ModelError):
    """The model, or the provider's filter, declined to answer."""


class ServerError(ModelError):
    """The provider failed, or could not be reached."""


class OutputError(ModelError):
    """A reply came but cannot be used as asked. It is kept as `.reply`."""

    def __init__(self, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.reply = reply


class CutOffError(OutputError):
    """The reply hit the token limit before its end."""


class ToolError(BrainError):
    """A tool call had bad arguments, was not allowed, or timed out."""


class RejectedError(ToolError):
    """A person rejected a tool call, or the work of a pattern that was called as a tool."""


class ChangedCodeError(BrainError):
    """A resumed run takes another course than the recorded one."""


class StoreError(BrainError):
    """A store failed. The run ends at once, and can be resumed when the store works again."""


class StoreFormatError(StoreError, ConfigError):
    """What was given is not a store, or one of a newer format. Nothing was written to it."""


class ReplayError(ConfigError):
    """A request is not in the recording that it must be replayed from."""


class RunBusyError(BrainError):
    """Another thread or process owns this run."""


class UnknownPatternError(ConfigError, KeyError):
    """No pattern has this name."""

    __str__ = Exception.__str__  # a KeyError would show its message in quotes


class UnknownRunError(ConfigError, LookupError):
    """There is no run with this id."""
