import datetime
import json
import random

import openpyxl
import pytest

from brain.errors import ConfigError
from brain.evals import Case, load_cases

CASES = [Case("Agent, who?", "007", {"id": "1"}), Case("Café; où?", "là", {"id": "2"})]
ROWS = [
    {"id": "1", "question": "Agent, who?", "answer": "007"},
    {"id": "2", "Question": "Café; où?", "ANSWER": "là"},
]
COMMAS = 'id,question,answer\n1,"Agent, who?",007\n2,Café; où?,là\n'
COLUMNS = {"id": ["1", "2"], "input": ["Agent, who?", "Café; où?"], "target": ["007", "là"]}
FILES = {
    "plain.csv": COMMAS,
    "bom.csv": COMMAS.encode("utf-8-sig"),
    "windows.csv": COMMAS.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": COMMAS.replace("\n", "\r"),
    "wide.csv": COMMAS.encode("utf-16"),
    "gaps.csv": "\n,,\n" + COMMAS.replace("\n", ",,\n\n , ,\n"),
    "title.csv": "Question\nMade in May, by us; v2\n\n" + COMMAS,
    "joined.csv": COMMAS.replace("007\n", "007\n\ufeffid,question,answer\n"),
    "semicolons.csv": 'id; Prompt ;EXPECTED\n1;Agent, who?;007\n2;"Café; où?";là',
    "declared.CSV": "sep=|\nid|task|output\n1|Agent, who?|007\n2|Café; où?|là",
    "tabs.tsv": "id\ttask\tanswers\n1\tAgent, who?\t007\n2\tCafé; où?\tlà\n",
    "fenced.csv": f"```csv\n{COMMAS}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```",
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"task": "a quiz", "cases": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "lines.txt": "\n".join(map(json.dumps, ROWS)),
}


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_cases(tmp_path / name, **options)

    return load


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("name", FILES)
def test_how_a_file_was_saved_changes_nothing(name, load):
    assert load(name, FILES[name]) == CASES


def test_a_workbook_reads_as_it_shows(tmp_path):
    rows = [["Quiz"], [], [None, "Task", "Answer"], [None, "a", 7], [], [None, 5, 0.1 + 0.2]]
    rows += [[None, "c", datetime.date(2020, 1, 2)], [None, "d", "007"], [None, "e", 0.5]]
    book = workbook(tmp_path / "q.xlsx", Notes=[["Read me"]], Cases=rows)
    book["Cases"]["C4"].number_format, book["Cases"]["C9"].number_format = "000", "0%"
    book.save(tmp_path / "q.xlsx")
    pairs = [("a", "007"), ("5", "0.3"), ("c", "2020-01-02"), ("d", "007"), ("e", "50%")]
    assert load_cases(tmp_path / "q.xlsx") == [Case(*pair) for pair in pairs]


def test_a_workbook_that_leaves_doubt_is_refused(tmp_path):
    workbook(tmp_path / "q.xlsx", A=[["task"], ["a"]], B=[["task"], ["b"]])
    with pytest.raises(ConfigError, match="ambiguous which sheet holds the cases: 'A', 'B'"):
        load_cases(tmp_path / "q.xlsx")
    workbook(tmp_path / "q.xlsx", A=[["task", "answer"], ["a", "#DIV/0!"]])
    with pytest.raises(ConfigError, match="Row 2 holds the error #DIV/0!"):
        load_cases(tmp_path / "q.xlsx")


def test_columns_can_be_named(load):
    text = "Quiz\nFrage;Input;Antwort\na;b;c"
    assert load("q.csv", text, task="frage", expected="Antwort") == [Case("a", "c", {"Input": "b"})]


def test_right_answers_are_optional_and_one_column_may_hold_commas(load):
    assert load("q.csv", 'task\nWho, me?\n"Yes, you"') == [Case("Who, me?"), Case("Yes, you")]


def test_quotes_in_a_bare_tsv_are_text(load):
    assert load("q.tsv", 'task\tanswer\n"Hi" means?\tx')[0].task == '"Hi" means?'
    assert load("q.tsv", 'task\tanswer\n"Say\n""Hi"" now"\tx')[0].task == 'Say\n"Hi" now'


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["a", "b"]', ["a", "b"]),
        ("['a', \"b's\"]", ["a", "b's"]),
        ("[1, 2]", "[1, 2]"),
        ("NA", "NA"),
    ],
)
def test_a_cell_may_hold_a_list_of_right_answers(cell, expected, load):
    assert load("q.tsv", f"task\texpected\nq\t{cell}")[0].expected == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "question,input,answer\na,b,c", "ambiguous .* task: 'question', 'input'.*task="),
        ("q.csv", "task,answer,output\na,b,c", "ambiguous .*'answer', 'output'.*expected="),
        ("q.csv", "task,task\na,b", "ambiguous which 'task'"),
        ("q.csv", "task,answer\nWho, me?,yes", "Row 2 has more cells"),
        ("q.csv", "task,answer,\nWho, me?,yes", "Row 2 has more cells"),
        ("q.csv", 'task,answer\na,b\n"c,d\ne,f', "quote in row 3 is never closed"),
        ("q.csv", "task,answer\n,b", "task is empty in row 2"),
        ("q.csv", "text,label\na,b", "columns are 'text', 'label'"),
        ("q.csv", "task,answer\n", "no cases"),
        ("q.csv", "", "no cases"),
        ("q.jsonl", '{"task": "a"}\n{"task": ', "Line 2 is not JSON"),
        ("q.json", "[" * 5000, "nested more than 200 levels"),
        ("q.json", "[1]", "Item 1 is a JSON int"),
        ("q.json", '{"a": [{"task": "x"}], "b": [{"task": "y"}]}', "which list .*: a, b"),
        ("q.xlsx", b"PK\x03\x04 cut off", "not a sound xlsx"),
        ("q.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_the_file_and_the_cause(name, content, message, load):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        load(name, content)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "none.csv", tmp_path):
        with pytest.raises(ConfigError, match="Cannot read cases"):
            load_cases(path)


def test_the_size_limit_is_named_and_covers_the_unpacked_size(load, tmp_path):
    with pytest.raises(ConfigError, match="max_bytes=10\\."):
        load("q.csv", COMMAS, max_bytes=10)
    workbook(tmp_path / "q.xlsx", A=[["task"], *([f"{n}" * 30_000] for n in range(5))])
    with pytest.raises(ConfigError, match="max_bytes=50,000 when unpacked"):
        load_cases(tmp_path / "q.xlsx", max_bytes=50_000)
    assert len(load_cases(tmp_path / "q.xlsx", max_bytes=500_000)) == 5


def test_a_damaged_file_gives_cases_or_the_documented_error(load):
    dice, refused = random.Random(3), 0
    for name, content in list(FILES.items()) * 20:
        data = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(3):
            at = dice.randrange(len(data))
            data[at : at + dice.randrange(3)] = dice.choice(
                [b"", b'"', b"\n", b"\0", b"\xff", b"["]
            )
        try:
            assert all(case.task.strip() for case in load(name, bytes(data)))
        except ConfigError:
            refused += 1
    assert refused


@pytest.mark.parametrize("lines", [1, 2])
def test_chat_messages_are_read_as_one_task(tmp_path, lines):
    def load(*messages):
        chat = [{"role": role, "content": content} for role, content in messages]
        file = tmp_path / "cases.jsonl"
        file.write_text((json.dumps({"input": chat, "ideal": "4"}) + "\n") * lines)
        return [(case.task, case.expected) for case in load_cases(file, expected="ideal")]

    question = "user", [{"type": "text", "text": "2 + 2?"}]
    assert load(("system", "Add."), question) == [("Add.\n\n2 + 2?", "4")] * lines
    assert load(("assistant", "Hi"), question)[0][0] == "assistant: Hi\n\nuser: 2 + 2?"
    with pytest.raises(ConfigError, match="chat messages, and message 1 is not text"):
        load(("user", [{"type": "image_url", "image_url": {}}]))
