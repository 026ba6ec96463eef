"""Reading figures from what the other benchmark scripts print."""

import contextlib
import importlib
import io
import re

from .sampling import process


def figures(script, arguments, pattern):
    """The named groups of `pattern`, as numbers, in what the script's `speed` function prints."""
    with process() as pool:
        output = pool.submit(_printed, script, arguments).result()
    if not (found := re.search(pattern, output)):
        raise RuntimeError(f"{script}.py printed nothing like {pattern!r}, but:\n{output}")
    return {name: float(figure) for name, figure in found.groupdict().items()}


def _printed(script, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(f"benchmarks.{script}").speed(*arguments)
    return output.getvalue()
