"""Reading figures from what the other benchmark scripts print."""

import re
import subprocess
import sys
from pathlib import Path


def figures(script, arguments, pattern):
    """The named groups of `pattern` in the script's output, as numbers."""
    command = [sys.executable, Path(__file__).parents[1] / script, *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout  # a miss exits 1
    if not (found := re.search(pattern, output)):
        raise RuntimeError(f"{script} printed nothing like {pattern!r}, but:\n{output}")
    return {name: float(figure) for name, figure in found.groupdict().items()}
