"""Every example in the manual runs, and prints what the manual says."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from brain.patterns import Index

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^```(?P<kind>python|console)(?: title=\"(?P<file>[^\"]+)\")?\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```$)?",
    re.S | re.M,
)


def commands(block):
    """Each `$ brain ...` line with the exit code that its comment gives, or else 0."""
    for line in re.findall(r"^\$ (brain .*)", block.replace("\\\n", ""), re.M):
        code = re.search(r"# .*exits? (?:with )?(\d+)", line)
        yield shlex.split(line, comments=True), int(code[1]) if code else 0


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.local] if page.name == "reranking.md" else [])
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
    ids=lambda p: p.relative_to(ROOT).as_posix(),
)
def test_the_examples_on_a_page_work(page, tmp_path, monkeypatch, capsys, stubbed_providers):
    if page.name == "scans.md" and not shutil.which("ocrmypdf"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("ocrmypdf is not on PATH")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in BLOCK.finditer(page.read_text("utf-8")):
        if block["file"]:
            Path(block["file"]).write_text(block["code"], "utf-8")
        if block["kind"] == "console":
            for (_, *arguments), code in commands(block["code"]):
                brain = shutil.which("brain", path=os.path.dirname(sys.executable))
                env = os.environ | {"BRAIN_CACHE_DIR": str(tmp_path / ".cache")}
                done = subprocess.run(
                    [brain, *arguments], capture_output=True, text=True, input="", env=env
                )
                assert done.returncode == code, f"{arguments}\n{done.stderr}"
            continue
        exec(compile(block["code"], page.name, "exec", dont_inherit=True), vars(module))
        printed = capsys.readouterr().out
        if block["output"] is not None:
            matches = doctest.OutputChecker().check_output
            assert matches(block["output"], printed, doctest.ELLIPSIS), printed


def test_the_demos_question_finds_its_passage():
    question = re.search(r"^QUESTION \?= (.*)", (ROOT / "Makefile").read_text(), re.M)[1]
    index = Index()
    index.add_files(sorted((ROOT / "docs").rglob("*.md")))
    assert "up to 64" in index.search(question)[0].text
