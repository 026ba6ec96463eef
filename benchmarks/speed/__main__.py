"""Run the same work on brain-patterns and its peers, and print the figures as Markdown.

Exits with 1 if a target is missed.
"""

import argparse
import compileall
import importlib
import os
import sys
import time
from pathlib import Path

import brain

from . import report

WORKLOADS = [
    *("imports", "chain", "tool_loop", "streams", "typed", "branches", "durable", "search"),
    *("embedded", "interfaces", "operations", "growth", "soak"),
]
PRIVACY = {
    "AGNO_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
}


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--quick", action="store_true", help="few rounds, and so rough figures")
    parser.add_argument("--each", action="store_true", help="print each feature's own figures too")
    parser.add_argument("--data", type=Path, help="the folder with XQuAD, which search needs")
    parser.add_argument("--write", action="store_true", help="also put the figures in the manual")
    options = parser.parse_args()
    if unknown := {*options.workloads, *options.skip} - {*WORKLOADS}:
        parser.error(f"There is no workload {unknown.pop()!r}. Use {', '.join(WORKLOADS)}.")
    if options.data and not (options.data / "xquad_docs.jsonl").exists():
        parser.error(f"{options.data} has no xquad_docs.jsonl.")
    if options.write and (options.workloads or options.skip or options.quick or not options.data):
        parser.error("The manual's figures are of one whole run. Give --write with --data alone.")
    return options


def main():
    options = parse()
    os.environ.update(PRIVACY)
    compileall.compile_dir(Path(brain.__file__).parent, quiet=1)  # pip compiled the peers
    setting, rows_of = report.setting(options.quick), {}
    names = [name for name in options.workloads or WORKLOADS if name not in options.skip]
    try:
        for name in names:
            start = time.perf_counter()
            rows_of[name] = importlib.import_module(f".{name}", __package__).rows(options)
            print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    finally:  # a failure or Ctrl-C still shows what was measured
        rows = [row for each in rows_of.values() for row in each]
        print(f"\n{report.tables(rows)}\n\n{setting}")
    if options.write:
        report.write_pages(rows_of, setting)
    return any(report.MISSED in row.get("result", "") for row in rows)


if __name__ == "__main__":
    sys.exit(main())
