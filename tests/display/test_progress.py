import io
import logging
import pickle
import re
import threading

import nbclient
import nbformat
import pytest

from brain.display import Progress
from brain.patterns import HITL, Agent, Loop, Parallel, PatternChain, Reply, Runner
from tests.parts import boom, echo_model
from tests.stores.victims import wait_for

EVIL = "\x1b[2J\x1b]0;owned\x07\x9b31mplain\r\x08"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """What a person would see now."""
        lines = []
        for up, text in re.findall(r"(?:\x1b\[(\d+)F\x1b\[J)?([^\n]*)\n", self.getvalue()):
            lines = [*lines[: len(lines) - int(up or 0)], re.sub(r"\x1b\[\d+m", "", text)]
        return lines


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "60", "LINES": "20", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    return Terminal()


def test_tokens_show_while_the_model_is_still_writing(terminal):
    class Slow:
        def complete(self, request):
            request.on_token("Roses are")
            wait_for(lambda: any("… Slow" in x and "Roses are" in x for x in terminal.screen()))
            return Reply("Roses are red")

    assert Runner(Agent(name="poet"), model=Slow(), on_event=Progress(terminal)).run("x").ok
    assert [line.split("  0")[0] for line in terminal.screen()][:2] == ["✓ Runner", "  ✓ poet"]
    assert len(terminal.screen()) == 3


def test_the_way_to_a_failure_and_a_question_stays_open(terminal):
    pattern = Parallel([PatternChain([str.upper, boom]), HITL(question="Send?")])
    Runner(pattern, on_event=Progress(terminal)).run("x")
    screen = "\n".join(terminal.screen())
    assert re.search(r"^\? Runner", screen) and re.search(r"✗ boom .* boom", screen)
    assert "? question  Send?" in screen


def test_a_large_run_fits_the_screen(terminal):
    together = threading.Barrier(40)

    def wide(task):
        together.wait()
        wait_for(lambda: any("more" in line for line in terminal.screen()) or together.broken)
        together.abort()
        return "漢字" * 200

    pattern = PatternChain([Loop(str, max_iterations=300), Parallel([wide] * 40)])
    Runner(pattern.patterns[0], on_event=Progress(terminal)).run("漢字" * 200)
    assert "296 earlier" in terminal.screen()[2]
    assert max(len(line) + line.count("漢") + line.count("字") for line in terminal.screen()) < 60
    before = len(terminal.screen())
    Runner(pattern, on_event=Progress(terminal)).run("x")
    assert len(terminal.screen()) - before <= 18


@pytest.mark.parametrize("tty", [True, False])
def test_no_escape_code_gets_through_and_no_color_is_respected(terminal, monkeypatch, tty):
    monkeypatch.setenv("NO_COLOR", "1")
    stream = terminal if tty else io.StringIO()
    Runner(Agent(name=EVIL), model=echo_model(), on_event=Progress(stream)).run(EVIL)
    shown = re.sub(r"\x1b\[\d+F\x1b\[J", "", stream.getvalue()) if tty else stream.getvalue()
    assert "plain" in shown and not re.search("[\x00-\x09\x0b-\x1f\x80-\x9f]", shown)


def test_by_default_it_writes_to_stderr_alone(capsys):
    pickle.loads(pickle.dumps(Runner(str.upper, on_event=Progress()))).run("x")
    out, err = capsys.readouterr()
    assert out == "" and "Runner/upper" in err


def test_in_a_notebook_it_updates_one_output():
    cell = nbformat.v4.new_code_cell(
        "import time\nfrom brain.display import Progress\nfrom brain.patterns import Runner\n"
        "_ = Runner(lambda t: time.sleep(0.3) or t, on_event=Progress()).run('<b>hi</b>')"
    )
    [output] = nbclient.execute(nbformat.v4.new_notebook(cells=[cell])).cells[0].outputs
    assert "✓" in output.data["text/html"] and "&lt;b&gt;hi" in output.data["text/html"]


def test_debug_logs_carry_the_run_and_path_and_no_prompt(caplog):
    caplog.set_level(logging.DEBUG, "brain")
    Runner(Agent(), model=echo_model()).run("secret", run_id="r1")
    assert [(record.run_id, record.path) for record in caplog.records] == [
        ("r1", "Runner/Agent/scripted"),
        ("r1", "Runner/Agent"),
        ("r1", "Runner"),
    ]
    assert "secret" not in caplog.text
