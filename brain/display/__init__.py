"""Listeners that show a run as it happens. Give them to `Runner(on_event=...)`."""

from brain.display._otel import OpenTelemetry
from brain.display._progress import Progress

__all__ = ["OpenTelemetry", "Progress"]
