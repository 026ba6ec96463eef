"""Tool search, and the file tools against hand-written code: `python -m benchmarks.folder DATA`.

DATA has `bfcl.jsonl`: cases of the Berkeley Function Calling Leaderboard, each with `task`,
`functions` and `answer`. The folder that is searched is a copy of the installed pandas.
"""

import json
import os
import shutil
import sys
import tempfile
import timeit
from pathlib import Path

import pandas

from brain.models import OpenAIChat
from brain.patterns import ReActAgent
from brain.testing import ScriptedModel, ToolCall
from brain.tools import Tool, files
from tests.stub_server import StubServer


def tool_search(data):
    cases = [json.loads(line) for line in (data / "bfcl.jsonl").read_text("utf-8").splitlines()]
    functions = {each["name"]: each for case in cases for each in case["functions"]}
    for defer in False, True:
        tools = [
            Tool(
                lambda: "",
                name=n,
                description=f["description"],
                schema=f["parameters"],
                defer=defer,
            )
            for n, f in functions.items()
        ]
        with StubServer(["Done."]) as server:
            model = OpenAIChat("stub", base_url=server.url, api_key="none")
            ReActAgent(tools, model=model).run(cases[0]["task"])
        size = len(json.dumps(server.requests[0].body, separators=(",", ":")))
        print(f"{len(tools)} tools, defer={defer}: the first request has {size:,} bytes")
    found = 0
    for case in cases:
        model = ScriptedModel([ToolCall("search_tools", {"query": case["task"]}), "Done."])
        ReActAgent(tools, model=model).run(case["task"])
        found += case["answer"]["name"] in [spec.name for spec in model.calls[1].tools]
    print(f"The right tool is among the five for {found} of {len(cases)} tasks")


def file_tools(root):
    shutil.copytree(
        Path(pandas.__file__).parent, root, ignore=shutil.ignore_patterns("*.pyc", "*.so")
    )
    _, search_files, read_file, _, edit_file = files(root, write=True)
    name = "core/frame.py"
    path = root / name

    def search():
        every = (Path(top, file) for top, _, names in os.walk(root) for file in names)
        return [each for each in every if "zebra crossing" in each.read_text("latin-1").lower()]

    def edit(old, new):
        with open(draft := root / "draft", "w", encoding="utf-8") as file:
            file.write(path.read_text("utf-8").replace(old, new))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def there_and_back(change):
        change("class DataFrame(", "class Table(")
        change("class Table(", "class DataFrame(")

    jobs = {
        "search the folder": (lambda: search_files("zebra crossing"), search),
        "read a page": (lambda: read_file(name, 9000), lambda: path.read_text("utf-8").split("\n")),
        "edit a file twice": (
            lambda: there_and_back(lambda old, new: edit_file(name, old, new)),
            lambda: there_and_back(edit),
        ),
    }
    for job, ways in jobs.items():
        ours, by_hand = (min(timeit.repeat(way, number=1, repeat=5)) for way in ways)
        print(f"{job}: {ours * 1000:.1f} ms, {ours / by_hand:.1f} times hand-written code")


if __name__ == "__main__":
    tool_search(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        file_tools(Path(folder, "pandas"))
