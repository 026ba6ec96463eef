"""Whatever shows text to a reader spells out what a terminal would obey. Data stays exact."""

import contextlib
import io
import json
import os
import subprocess
import sys
import unicodedata

import pytest

from brain import errors
from brain.authoring import warn
from brain.display import Progress
from brain.evals import compare
from brain.patterns import HITL, Agent, PatternChain, PatternResult, ReActAgent, Runner, ToolCall
from brain.retrieval import FileReport
from brain.testing import ScriptedModel
from tests.stores.raw import needs_signals

TEXT, SHOWN = "a\x1b[2Jb\u202ec\x9bd\x08e", r"a\x1b[2Jb\u202ec\x9bd\x08e"


def assert_spelt_out(output):
    assert SHOWN in output
    assert not set(output) & set("\u202e\x9b\x08") and "\x1b[2J" not in output


def says(task):
    return TEXT


def fails(task):
    raise errors.ModelError(TEXT)


def uses_a_tool():
    return ReActAgent([says], model=ScriptedModel([ToolCall("says", {"task": TEXT}), TEXT]))


def progress(pattern):
    Runner(pattern, on_event=Progress(stream := io.StringIO())).run("x")
    return stream.getvalue()


PATTERNS = {
    "an answer": lambda: PatternChain([says]),
    "an error": lambda: PatternChain([fails]),
    "a tool": uses_a_tool,
    "a question": lambda: HITL(says, question=TEXT),
    "a name": lambda: PatternChain([Agent(name=TEXT, model=ScriptedModel([TEXT]))]),
}
VIEWS = {
    "repr": lambda pattern: repr(pattern.run("x")),
    "explain": lambda pattern: pattern.run("x").explain(),
    "spans": lambda pattern: repr(list(pattern.run("x").trace.walk())),
    "progress": progress,
    "comparison": lambda pattern: str(compare({TEXT: pattern}, [("x", "y")], "exact")),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_view_of_a_run_spells_them_out(pattern, view):
    assert_spelt_out(VIEWS[view](PATTERNS[pattern]()))


def test_no_control_character_or_override_is_left_and_other_text_is_unchanged():
    reordering = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for c in map(chr, range(0x3000)):
        unfit = unicodedata.category(c) == "Cc" or unicodedata.bidirectional(c) in reordering
        shown = PatternResult(stop_reason=c).explain().removeprefix("ended: ")
        assert shown == (ascii(c)[1:-1] if unfit and c not in "\t\n" else c)


def test_a_report_on_files_spells_them_out():
    assert_spelt_out(str(FileReport(unreadable={TEXT: TEXT})))


def test_a_log_line_spells_them_out(caplog):
    warn(TEXT)
    assert_spelt_out(caplog.text)


def test_data_stays_exact():
    assert str(PatternChain([says, str]).run("x")) == TEXT
    assert TEXT in PatternChain([fails]).run("x").error
    assert HITL(says).run("x").waiting_for["draft"] == TEXT


def test_a_model_is_told_of_an_error_exactly():
    def refuses(task):
        raise errors.ToolError(TEXT)

    def passes_on(task):
        PatternChain([fails]).run(task).raise_for_error()

    for tool in (refuses, passes_on):
        model = ScriptedModel([ToolCall(tool.__name__, {"task": "x"}), "Done."])
        [*_, last] = ReActAgent([tool], model=model).run("x").trace.children
        assert TEXT in last.messages[-1].text


APP = f"""
from brain.patterns import *
TEXT = {TEXT!a}
says = lambda task: TEXT
def fails(task): raise ValueError(TEXT)
def asks(task): return str(ask_human(TEXT, TEXT, choices={{"edit": TEXT, TEXT: None}}))
both = Parallel([HITL(says, question=TEXT), HITL(says)])
"""
BRAIN = [sys.executable, "-c", "from brain.cli import main; main()"]


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return f"{tmp_path / 'app.py'}:"


def at_a_terminal(*arguments, typed=b""):
    import pty

    ours, theirs = pty.openpty()
    streams, seen = dict.fromkeys(["stdin", "stdout", "stderr"], theirs), b""
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([*BRAIN, *arguments], env=environment, **streams):
        os.close(theirs)
        os.write(ours, typed)
        with contextlib.suppress(OSError):  # how Linux says that it has ended
            while more := os.read(ours, 4096):
                seen += more
    os.close(ours)
    return seen.decode()


@needs_signals
@pytest.mark.parametrize("target", ["says", "fails", "asks"])
def test_the_command_spells_them_out_at_a_terminal(app, target):
    assert_spelt_out(at_a_terminal("run", app + target, "x", typed=b"edit\nmine\n"))


@needs_signals
def test_stored_runs_spell_them_out_at_a_terminal(app, tmp_path):
    store = ["--store", str(tmp_path / "runs.db")]
    for command in (
        ["run", app + "both", TEXT, "--run-id", TEXT],
        ["runs", "list"],
        ["runs", "show", TEXT],
        ["runs", "resume", TEXT, app + "both", "--decision", "approve"],  # says which are open
        ["runs", "delete", TEXT],
    ):
        assert_spelt_out(at_a_terminal(*command, *store, typed=b"\n\n"))


def test_a_piped_answer_is_exact(app):
    def piped(*options):
        return subprocess.run([*BRAIN, "run", app + "says", "x", *options], capture_output=True)

    done = piped()
    assert done.stdout.decode() == TEXT + os.linesep
    assert_spelt_out(done.stderr.decode())
    assert json.loads(piped("--json").stdout)["answer"] == TEXT
