"""Any text as the argument of `quick`. It gives a pattern or a ConfigError."""

import contextlib

import atheris
from harness import fuzz

with atheris.instrument_imports(include=["brain.patterns"]):
    from brain.errors import ConfigError
    from brain.patterns import BasePattern, quick


def target(data):
    with contextlib.suppress(ConfigError):
        assert isinstance(quick(data.decode(errors="surrogateescape")), BasePattern)


if __name__ == "__main__":
    fuzz(target, ["researcher > writer", "writer | writer | react", "writer <-> critic"])
