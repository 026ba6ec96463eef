"""The example notebooks run from top to bottom in a real Jupyter kernel."""

import json
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from brain.models._local_weights import VISION, find_weights

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "examples").glob("*.ipynb"))


@pytest.fixture
def outputs_of(tmp_path, monkeypatch):
    """Runs a notebook, and gives what each code cell showed, by its type."""
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):  # none of the user's
        monkeypatch.setenv(name, str(tmp_path / name))

    def run(name):
        notebook = nbformat.read(NOTEBOOKS[0].with_name(f"{name}.ipynb"), as_version=4)
        nbclient.execute(notebook, cwd=tmp_path, timeout=240)
        cells = []
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cells.append(shown := {})
            for output in cell.outputs:
                # IPython reports a view that raises as an output, and lets the cell pass.
                assert output.output_type != "error", output
                assert output.get("name") != "stderr", output
                shown |= output.get("data") or {"stdout": shown.get("stdout", "") + output.text}
        return cells

    return run


def stop_reason(shown):
    return re.search(r'<span class="bp-badge[^>]*>(\w+)', shown["text/html"])[1]


def test_compose_and_inspect(outputs_of, tmp_path):
    _, diagram, result, steps, _, stopped, _ = outputs_of("compose_and_inspect")
    assert "Diagram of" in diagram["text/html"]
    assert (stop_reason(result), stop_reason(stopped)) == ("done", "budget")
    assert result["text/plain"].startswith("PatternResult(answer='Sorry about the leak.")
    assert len(result["text/plain"]) < 200
    assert result["text/html"] in (tmp_path / "support.html").read_bytes().decode()

    rows = re.findall(r"<tr.*?</tr>", steps["text/html"], re.S)
    columns, *values = (re.findall(r"<t[hd]>(.*?)</t[hd]>", row)[1:] for row in rows)
    table = [dict(zip(columns, row, strict=True)) for row in values]
    assert [(row["pattern"], row["ok"]) for row in table] == [
        ("research", "True"),
        ("reply", "True"),
    ]
    assert not any(cell.startswith(("{", "[", "(")) for row in values for cell in row)


def test_write_your_own_pattern(outputs_of):
    _, diagram, traced, budgeted, streamed, nested = outputs_of("write_your_own_pattern")
    assert "polisher" in diagram["text/html"]
    assert "4 model calls" in traced["text/html"]
    assert stop_reason(budgeted) == "budget"
    assert streamed == {"stdout": "Boils water, fast."}
    assert "BOILS WATER, FAST." in nested["text/plain"]
    assert "min(drafts, key=len)" in nested["text/html"]  # a traceback quotes the cell


def test_approve_and_resume(outputs_of):
    _, _, paused, waiting, resumed, payments = outputs_of("approve_and_resume")
    assert stop_reason(paused) == "suspended"
    assert waiting["stdout"] == "payments: []\n"
    assert "Allow refund(order=4127, francs=60)?" in waiting["text/plain"]
    assert "Refunded 45 francs" in resumed["text/plain"]
    assert payments["text/plain"] == "[(4127, 45)]"


@pytest.mark.local
def test_read_an_invoice(outputs_of):
    find_weights(VISION)  # a first download would show its progress in the notebook
    page, _, paused, question, finished = outputs_of("read_an_invoice")
    assert "image/png" in page
    assert stop_reason(paused) == "suspended"
    assert "invoice.png" in question["text/plain"]
    checked = json.loads(question["stdout"])
    read = checked["invoice"]  # rightly or not
    assert checked["adds_up"] == (read["subtotal"] + read["tax"] == read["total"])
    assert finished["stdout"] == f"Booked {read['total']} francs for invoice {read['number']}.\n"


@pytest.mark.local
def test_tune_a_router(outputs_of, monkeypatch):
    requests = Path(__file__).resolve().parents[2] / "shared/data/answers/snips_intents.jsonl"
    if not requests.exists():
        pytest.skip("The SNIPS requests are not in ../shared.")
    monkeypatch.setenv("SNIPS", str(requests))
    monkeypatch.setenv("SNIPS_CASES", "21")
    _, tuned, _ = outputs_of("tune_a_router")
    assert "On 11 cases held out" in tuned["text/html"] and "classify(" in tuned["text/html"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_kept_without_outputs_and_names_its_model_once(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert sum(len(re.findall(r"(ScriptedModel|Local)\(", cell.source)) for cell in code) == 1


def test_an_interrupt_shows_one_line_with_the_runs_id(outputs_of, tmp_path):
    code = """
import signal
from brain.patterns import PatternChain, Runner

slow = PatternChain([lambda task: signal.raise_signal(signal.SIGINT)])
Runner(slow, store="runs.db").run("x", run_id="report-7")
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.execute(notebook, cwd=tmp_path, timeout=120, allow_errors=True)
    [output] = notebook.cells[0].outputs
    [line] = output.traceback
    assert output.ename == "KeyboardInterrupt" and line.endswith("runner.resume('report-7').")
