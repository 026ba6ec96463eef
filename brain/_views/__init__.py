"""Drawing patterns and results. This package knows only plain data, and runs nothing.

A pattern is drawn as a `diagram`, which that module writes as Mermaid or DOT, and `boxes` as
HTML. A result is drawn by `html`, with its rows from `outline` and its texts from `panels`.
`markup` escapes text for every HTML view, those of `brain.evals` included.
`markdown` formats an answer. The functions here say whether a person is watching.
"""

from __future__ import annotations

import sys
from typing import Any


def notebook_shell() -> Any:
    """The IPython shell that is running, if one is. IPython is never imported for this."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def in_notebook() -> bool:
    return hasattr(notebook_shell(), "kernel")


def is_watched() -> bool:
    """Whether a person would see a progress bar: in a notebook, or with stderr on a terminal."""
    return in_notebook() or bool(sys.stderr and sys.stderr.isatty())
