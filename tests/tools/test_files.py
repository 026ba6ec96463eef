import codecs
import multiprocessing
import os
import pickle
import random
import re
import signal
import stat
import threading

import pytest

from brain.errors import ConfigError, ToolError
from brain.patterns import (
    HITL,
    CodeAgent,
    Fallback,
    Map,
    Parallel,
    PatternChain,
    PatternResult,
    Race,
    ReActAgent,
    Retry,
    Runner,
    Saga,
    Supervisor,
    Vote,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from brain.tools import files, toolbox
from tests import pictures
from tests.parts import contents, in_turn
from tests.stores.interrupts import watching
from tests.stores.raw import dump, forked


@pytest.fixture
def root(tmp_path):
    (tmp_path / "secret.txt").write_text("the key is 7431")
    (tmp_path / "root/src").mkdir(parents=True)
    (tmp_path / "root/src/a.py").write_text("one\ntwo\nthree\n")
    return tmp_path / "root"


def told(root, name, **arguments):
    """The message that a model gets for a call."""
    return toolbox(files(root, write=True))[name].respond(ToolCall(name, arguments))[1]


def edit(old, new, path="src/a.py"):
    return ToolCall("edit_file", {"path": path, "old": old, "new": new})


def write(text, path="src/a.py"):
    return ToolCall("write_file", {"path": path, "text": text})


def reviewed(root, *turns, store=None):
    agent = ReActAgent([files(root, write=True)], max_steps=50, model=in_turn(*turns, "Done."))
    return Runner(Saga(HITL(agent)), store=store)


def exit_code(work, *arguments):
    """That of a forked process which does this work."""
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def test_only_reading_is_offered_by_default(root):
    assert [each.name for each in files(root)] == ["list_files", "search_files", "read_file"]


def test_a_missing_root_is_refused(root):
    with pytest.raises(ConfigError, match="There is no folder"):
        files(root / "src/a.py")


@pytest.mark.parametrize(
    "path",
    [
        *("../secret.txt", "src/../../secret.txt", "{above}/secret.txt", "{above}/root2/x"),
        *("file-link", "folder-link/secret.txt", "folder-link/new.txt", "dangling-link"),
        "loop/../file-link",
    ],
)
def test_no_path_leaves_the_root(root, path):
    for name, target in ("file", "secret.txt"), ("folder", ""), ("dangling", "new.txt"):
        (root / f"{name}-link").symlink_to(root.parent / target)
    (root / "loop").symlink_to("loop")
    path, before = path.format(above=root.parent), contents(root.parent)
    calls = {"read_file": {}, "list_files": {}, "search_files": {"text": "key"}}
    calls |= {"write_file": {"text": "x"}, "edit_file": {"old": "key", "new": "x"}}
    for name, more in calls.items():
        assert "leads outside the folder" in told(root, name, path=path, **more).text
    assert "7431" not in told(root, "search_files", text="key").text
    assert "secret" not in told(root, "list_files").text
    assert contents(root.parent) == before


def test_a_link_or_an_absolute_path_may_lead_to_a_file_inside(root):
    (root / "link").symlink_to("src/a.py")
    told(root, "edit_file", path="link", old="two", new="2")
    assert (root / "link").is_symlink()
    assert told(root, "read_file", path=str(root / "src/a.py")).text == "one\n2\nthree\n"


def test_a_write_does_not_reach_outside_through_a_hard_link(root):
    os.link(root.parent / "secret.txt", root / "hard")
    told(root, "write_file", path="hard", text="new")
    assert (root.parent / "secret.txt").read_text() == "the key is 7431"


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("read_file", {"path": "nowhere"}, "There is no file nowhere"),
        ("read_file", {"path": "src"}, "is a folder"),
        ("read_file", {"path": "pipe"}, "pipe or socket"),
        ("read_file", {"path": "a\0b"}, "not a valid path"),
        ("read_file", {"path": "x" * 5000}, "name too long"),
        ("read_file", {"path": "data.bin"}, "binary file of 1,024 bytes"),
        ("read_file", {"path": "huge.log"}, "too large: 20,000,000 bytes"),
        ("read_file", {"path": "src/a.py", "line": 9}, "It has 3 lines"),
        ("list_files", {"path": "nowhere"}, "no file or folder"),
        ("search_files", {"text": ""}, "not empty"),
        ("write_file", {"path": "data.bin", "text": ""}, "binary"),
        ("write_file", {"path": "huge.log", "text": ""}, "too large"),
        ("write_file", {"path": "src/a.py/b", "text": ""}, "Not a directory"),
        ("write_file", {"path": ".git/hooks/pre-commit", "text": "x"}, "git's own"),
        ("write_file", {"path": "new/", "text": ""}, "names a folder"),
        ("write_file", {"path": "fixed", "text": ""}, "read-only"),
        ("edit_file", {"path": "nowhere", "old": "a", "new": "b"}, "There is no file"),
        ("edit_file", {"path": "src/a.py", "old": "four", "new": ""}, "is not in src/a.py"),
        ("edit_file", {"path": "src/a.py", "old": "", "new": "x"}, "is not in src/a.py"),
        ("edit_file", {"path": "src/a.py", "old": "t", "new": ""}, "at lines 2 and 3"),
        ("edit_file", {"path": "latin", "old": "aa", "new": ""}, "more than once"),
        ("edit_file", {"path": "latin", "old": "Größe", "new": "大"}, "which has no '大'"),
    ],
)
def test_a_call_that_cannot_work_is_explained_and_changes_nothing(root, name, arguments, said):
    (root / "data.bin").write_bytes(bytes(range(256)) * 4)
    (root / "latin").write_bytes("Die Größe für aaa\n".encode("cp1252"))
    (root / "fixed").write_text("x")
    (root / "fixed").chmod(0o444)
    with (root / "huge.log").open("wb") as huge:
        huge.truncate(20_000_000)
    os.mkfifo(root / "pipe")
    before, message = contents(root), told(root, name, **arguments)
    assert message.is_error and said in message.text and str(root) not in message.text
    assert contents(root) == before


def test_an_image_is_shown_as_one(root):
    (root / "shot").write_bytes(pictures.image())
    (root / "tall.png").write_bytes(pictures.image(size=(1, 9000)))
    [shown] = told(root, "read_file", path="shot").attachments
    assert (shown.media_type, shown.data) == ("image/png", pictures.image())
    assert "too large" in told(root, "read_file", path="tall.png").text


def pages(root, name, **arguments):
    """The text of each page, following what the one before says."""
    while True:
        text = told(root, name, **arguments).text
        assert len(text) < 20_000
        page, _, more = text.partition("\n[There is more at ")
        yield page
        if not more:
            return
        arguments.pop("column", None)
        arguments |= {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", more)}


def test_pages_give_all_of_a_file_and_of_its_longest_line(root):
    text = "".join(f"line {n}\n" for n in range(9000)) + "x" * 50_000 + "\nend"
    (root / "long").write_text(text)
    assert "".join(pages(root, "read_file", path="long")) == text
    assert told(root, "read_file", path="long", line=9002).text == "end"


def test_pages_give_every_file_and_every_match(root):
    names = [f"many/{'n' * 40}{n:04}.txt" for n in range(1000)]
    (root / "many").mkdir()
    for name in names:
        (root / name).write_text("a\nNeedle (here)\n")
    assert "\n".join(pages(root, "list_files", glob="*.txt")).splitlines() == names
    found = "\n".join(pages(root, "search_files", text="needle (")).splitlines()
    assert found == [f"{name}:2: Needle (here)" for name in names]


def test_a_search_says_what_it_left_out_and_shows_a_match_in_a_long_line(root):
    (root / "min.js").write_text("x" * 5000 + "two" + "y" * 5000)
    (root / "data.bin").write_bytes(b"\0\1\2two" * 50)
    with (root / "huge").open("wb") as huge:
        huge.truncate(20_000_000)
    in_long_line, plain, too_large = told(root, "search_files", text="two").text.splitlines()
    assert too_large.startswith("(Not searched: huge is too large")
    assert in_long_line.startswith("min.js:1:4901: x") and "two" in in_long_line
    assert plain == "src/a.py:2: two"


def test_what_tools_have_made_is_named_and_not_entered_unless_asked_for(root):
    for path in ".git/config", "node_modules/x/i.js", "env/pyvenv.cfg", ".github/ci.yml":
        (root / path).parent.mkdir(parents=True)
        (root / path).touch()
    left_out = [f"{name}/ (not entered)" for name in (".git", "env", "node_modules")]
    listed = told(root, "list_files").text.splitlines()
    assert listed == [left_out[0], ".github/ci.yml", *left_out[1:], "src/a.py"]
    assert told(root, "list_files", path="node_modules").text == "node_modules/x/i.js"


@pytest.mark.parametrize(
    "glob", ["*.py", "a.*", "**/*.py", "src/**/*.py", "./src/*", "**/a.py", "*.{js,py}"]
)
def test_a_glob_matches_a_name_or_a_path(root, glob):
    (root / "extra.txt").touch()
    (root / "data.pyc").touch()
    assert told(root, "list_files", glob=glob).text == "src/a.py"


SAVED_AS = [(b"", name) for name in ("utf-8", "cp1252", "utf-16-le")]
SAVED_AS += [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF32_LE, "utf-32-le")]
SAVED_AS += [(codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), SAVED_AS)
def test_line_ends_and_encodings_are_kept(root, mark, encoding, end):
    def saved(text):
        return mark + text.replace("\n", end).encode(encoding)

    (path := root / "note").write_bytes(saved(text := "Die Größe\nist für\nalle gleich."))
    assert told(root, "read_file", path="note").text == text
    assert told(root, "search_files", text="FÜR").text == "note:2: ist für"
    told(root, "edit_file", path="note", old="Größe\nist", new="Länge\n\nbleibt")
    assert path.read_bytes() == saved("Die Länge\n\nbleibt für\nalle gleich.")
    told(root, "write_file", path="note", text="Schön\n")
    assert path.read_bytes() == saved("Schön\n")


def test_an_edit_leaves_mixed_line_ends_and_stray_bytes_as_they_are(root):
    (path := root / "note").write_bytes(codecs.BOM_UTF8 + b"a\r\nb\xff\nc\nd\r\ne")
    told(root, "edit_file", path="note", old="c\r\nd", new="C\nD")
    assert path.read_bytes() == codecs.BOM_UTF8 + b"a\r\nb\xff\nC\nD\r\ne"


def test_plain_ascii_becomes_utf_8_and_a_mode_is_kept(root):
    (path := root / "src/a.py").chmod(0o751)
    told(root, "edit_file", path="src/a.py", old="two", new="zwölf")
    assert path.read_bytes() == "one\nzwölf\nthree\n".encode()
    assert stat.S_IMODE(path.stat().st_mode) == 0o751


def test_a_rejection_takes_back_every_change_in_another_process(root, store):
    before = contents(root)
    turns = edit("two", "2"), write("new", "a/b/c.txt"), write(""), write("x\n"), edit("x", "y")
    waiting = reviewed(root, *turns, store=store).run("Go.")
    assert contents(root) != before

    def reject():
        assert (
            reviewed(root, store=store).resume(waiting.run_id, "reject").stop_reason == "rejected"
        )

    assert exit_code(reject) == 0
    assert contents(root) == before


def test_random_changes_are_all_taken_back(root):
    rng = random.Random(0)
    texts = ["".join(rng.choices("ab\né", k=rng.randrange(6))) for _ in range(45)]
    before = contents(root)
    runner = reviewed(root, *(write(text, rng.choice(["src/a.py", "b/c"])) for text in texts))
    result = runner.resume(runner.run("Go."), "reject")
    assert [row["ok"] for row in result.metadata["undone"]] == [True] * 45
    assert contents(root) == before


@pytest.mark.parametrize("change", ["edits", "deletes", "links"])
def test_an_undo_never_overwrites_what_a_person_has_done_since(root, change):
    runner = reviewed(root, edit("two", "2"), write("x", "new/mine"), write("y", "other"))
    waiting, path = runner.run("Go."), root / "src/a.py"
    (root / "new/theirs").write_text("theirs")
    (root / "copy").write_bytes(path.read_bytes())
    path.unlink()
    {"edits": lambda: path.write_text("mine"), "links": lambda: path.symlink_to("../copy")}.get(
        change, int
    )()
    expected = {k: v for k, v in contents(root).items() if k not in ("new/mine", "other")}
    result = runner.resume(waiting, "reject")
    assert "src/a.py has been changed since, so it was left as it is" in result.error
    assert contents(root) == expected


def test_the_calls_of_one_turn_change_a_file_in_their_order(root):
    steps = [edit(str(n), str(n + 1)) for n in range(9)]
    turn = [write("0"), *steps, ToolCall("read_file", {"path": "src/a.py"})]
    model = ScriptedModel([turn, "Done."])
    ReActAgent(files(root, write=True), model=model).run("Go.")
    assert model.calls[1][-1].text == "9"


def test_branches_that_edit_one_file_lose_no_edit(root):
    (path := root / "src/a.py").write_text(before := "".join(f"<{n}>\n" for n in range(30)))
    edit_file = toolbox(files(root, write=True))["edit_file"]
    edits = Map(lambda n: edit_file("src/a.py", f"<{n}>", f"[{n}]"), str.split)
    runner = Runner(Saga(HITL(edits)))
    waiting = runner.run(" ".join(map(str, range(30))))
    assert path.read_text() == "".join(f"[{n}]\n" for n in range(30))
    runner.resume(waiting, "reject")
    assert path.read_text() == before


@pytest.mark.parametrize("side_by_side", [False, True])
def test_another_try_does_not_make_an_edit_twice(root, side_by_side):
    agent = ReActAgent(files(root, write=True), model=in_turn(edit("two", "two more"), "Done."))
    verdicts = iter([False, True])
    retry = Retry(agent, accept=lambda _: next(verdicts), backoff=0)
    assert (Vote(agent, n=8) if side_by_side else retry).run("Go.").ok
    assert (root / "src/a.py").read_text() == "one\ntwo more\nthree\n"


@pytest.mark.parametrize(
    "calls", [(write("2"), write("two")), (edit("two", "2"), edit("2", "two"))]
)
def test_another_try_makes_a_change_again_if_it_no_longer_stands(root, calls):
    before, model = contents(root), ScriptedModel([*calls, "Done.", calls[0], "Done."])
    runner = Runner(Saga(HITL(ReActAgent(files(root, write=True), model=model))))
    waiting = runner.resume(runner.run("Go."), {"decision": "revise", "text": "As at first."})
    assert "2" in (root / "src/a.py").read_text()
    runner.resume(waiting, "reject")
    assert contents(root) == before


def test_a_code_agent_and_a_supervisor_use_them_too(root):
    code = "edit_file('src/a.py', 'one', read_file('src/a.py').split()[-1])"
    coder = CodeAgent(files(root, write=True), model=in_turn(f"```python\n{code}\n```", "Done."))
    model = in_turn(ToolCall("coder", {"task": "Go."}), edit("two", "2"), "Done.")
    runner = Runner(Saga(HITL(Supervisor({"coder": coder}, tools=files(root, write=True)))))
    runner.model, before = model, contents(root)
    waiting = runner.run("Go.")
    assert (root / "src/a.py").read_text() == "three\n2\nthree\n"
    runner.resume(waiting, "reject")
    assert contents(root) == before


def test_an_edit_that_needs_approval_applies_to_the_file_as_it_then_is(root):
    tools = [tool(each, approval=each.undo is not None) for each in files(root, write=True)]
    runner = Runner(Saga(HITL(ReActAgent(tools, model=in_turn(edit("two", "2"), "Done.")))))
    waiting = runner.run("Go.")
    (path := root / "src/a.py").write_text("zero\ntwo\n")
    waiting = runner.resume(waiting, "approve")
    assert path.read_text() == "zero\n2\n"
    runner.resume(waiting, "reject")
    assert path.read_text() == "zero\ntwo\n"


def test_a_store_keeps_only_what_an_edit_has_changed(root, tmp_path):
    (root / "src/a.py").write_text("".join(f"line {n}\n" for n in range(100_000)))
    edits = [edit(f"line {n}000\n", "gone\n") for n in range(10, 30)]
    assert reviewed(root, *edits, store=(store := str(tmp_path / "runs.db"))).run("Go.").suspended
    assert len(str(dump(store))) < 100_000


def test_they_pickle_and_print_as_they_were_made(root, monkeypatch):
    monkeypatch.chdir(root)
    tools = files(".", write=True)
    assert str(ReActAgent([*tools, len])) == "ReActAgent([*files('.', write=True), len])"
    monkeypatch.chdir(root.parent)
    with pytest.raises(ToolError, match="no file"):
        pickle.loads(pickle.dumps(tools))[2]("secret.txt")


TURNS = edit("two", "two more"), write("new", "a/b/c.txt"), write("last\n")
FILE_CALLS = os.mkdir, os.fsync, os.replace, os.unlink, os.rmdir


def resume_until_killed(runner, run_id, point):
    """Die just after the nth change to the folder, or to the store."""

    def counts(frame, event, called):
        is_commit = event == "return" and frame.f_code.co_name == "_commit"
        return is_commit or (event == "c_return" and called in FILE_CALLS)

    with watching(counts, point, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        runner.resume(run_id)


@pytest.mark.parametrize("then", ["goes on", "is cancelled", "is killed in its undoing"])
def test_a_kill_at_any_point_needs_no_person_and_loses_nothing(root, tmp_path, then):
    before, store = contents(root), str(tmp_path / "runs.db")
    runner, kills = reviewed(root, *TURNS, store=store), 0
    runner.resume(runner.run("Go."), "reject")  # so that all is imported before a fork
    for point in range(500):
        id = str(point)
        if then == "is killed in its undoing":
            runner.run("Go.", run_id=id)
            runner.answer(id, {open_store(store).load(id).waiting_for["id"]: "reject"})
        else:
            runner.start("Go.", run_id=id)
        if exit_code(resume_until_killed, runner, id, point) == 0:
            break
        kills += 1
        if then == "is cancelled":
            runner.store.cancel(id)
        result = runner.resume(id)
        if then == "goes on":
            assert (root / "src/a.py").read_text() == "last\n"
            assert not any(".brain" in name for name in contents(root))
            result = runner.resume(id, "reject")
        assert not result.pending and "not be undone" not in result.error
        assert contents(root) == before
    assert 8 < kills < 500


@pytest.mark.parametrize("last", [[], [edit("two", "2", "app")], [write("2", "app")]])
def test_a_failed_try_is_not_undone_under_the_winners_work(root, last):
    first = [write("two", "app"), edit("two", "2", "app"), write("x", "scrap")]
    replies = [*first, ConnectionError(), write("2" if not last else "two", "app"), *last, "Done."]
    agent, before = (
        ReActAgent(files(root, write=True), model=ScriptedModel(replies)),
        contents(root),
    )
    runner = Runner(Saga(HITL(Saga(Fallback([agent, agent])))))
    waiting = runner.run("Go.")
    assert (root / "app").read_text() == "2" and not (root / "scrap").exists()
    assert "undone" not in runner.resume(waiting, "reject").error
    assert contents(root) == before


def test_a_saga_that_fails_leaves_a_file_that_a_sibling_has_written_since(root):
    write_file, wrote = files(root, write=True)[3], threading.Barrier(2, timeout=60)

    def fails(task):
        write_file("app", "same"), wrote.wait(), wrote.wait()
        raise RuntimeError("No.")

    def works(task):
        wrote.wait(), write_file("app", "same"), wrote.wait()
        return "Done."

    result = Parallel([Saga(fails), works], min_ok=1).run("Go.")
    assert "A later call that stands" in result.error and (root / "app").read_text() == "same"


def test_another_try_is_told_if_its_edit_was_made_and_the_file_has_changed_since(root):
    calls = [edit("one\n", "one\nimport sy\n"), edit("sy\n", "sys\n")]
    model = ScriptedModel([*calls, ConnectionError(), *calls, "Done."])
    result = Retry(ReActAgent(files(root, write=True), model=model), backoff=0).run("Go.")
    assert (root / "src/a.py").read_text() == "one\nimport sys\ntwo\nthree\n"
    assert "has changed since" in result.steps[-3].observation
    assert result.steps[-2].observation.endswith("Edited src/a.py.")


@pytest.mark.parametrize("call", [os.fsync, os.replace])
def test_an_interrupted_edit_is_made_once_though_a_sibling_gets_in_first(root, tmp_path, call):
    before, edit_file, sibling_is_done = (
        contents(root),
        files(root, write=True)[4],
        threading.Event(),
    )
    parent = os.getpid()

    def first(task):
        assert os.getpid() != parent or sibling_is_done.wait(60)
        return edit_file("src/a.py", "one", "one 1")

    def second(task):
        assert os.getpid() == parent or sibling_is_done.wait(60)
        return [edit_file("src/a.py", "three", "3"), sibling_is_done.set()][0]

    def killed():
        def counts(frame, event, called):
            return event == "c_return" and called is call

        with watching(counts, 0, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            runner.run("Go.", run_id="r")

    runner = Runner(Saga(HITL(Parallel([first, second]))), store=tmp_path / "runs.db")
    assert exit_code(killed) == -signal.SIGKILL
    assert runner.resume("r").suspended and (root / "src/a.py").read_text() == "one 1\ntwo\n3\n"
    runner.resume("r", "reject")
    assert contents(root) == before


def test_processes_that_edit_one_file_lose_no_edit(root):
    (path := root / "src/a.py").write_text("".join(f"<{n}>\n" for n in range(60)))
    edit_file = files(root, write=True)[4]
    with forked(lambda: [edit_file("src/a.py", f"<{n}>", f"[{n}]") for n in range(30)]):
        for n in range(30, 60):
            edit_file("src/a.py", f"<{n}>", f"[{n}]")
    assert path.read_text() == "".join(f"[{n}]\n" for n in range(60))


def test_code_gets_all_of_a_file_or_a_listing_and_no_remarks(root):
    (root / "long").write_text(text := "".join(f"line {n}\n" for n in range(9000)))
    (root / "empty").touch()
    (root / ".git").mkdir()
    code = """for path in list_files().splitlines():
    write_file(path, read_file(path).replace("line", "row"))
len(search_files("row").splitlines()), list_files(glob="*.none")"""
    model = in_turn(f"```python\n{code}\n```", "Done.")
    result = CodeAgent(files(root, write=True), model=model).run("Go.")
    assert result.steps[0].observation == "(9000, '')"
    assert (root / "long").read_text() == text.replace("line", "row") == files(root)[2]("long")
    assert (root / "empty").read_text() == ""


def test_a_charset_that_an_ascii_file_only_mentions_is_not_its_encoding(root):
    (path := root / "page.py").write_text("PAGE = '<meta charset=\"iso-8859-1\">Cafe'\n")
    told(root, "edit_file", path="page.py", old="Cafe", new="Café")
    assert "Café" in path.read_text("utf-8")


def test_an_undo_can_be_tried_again_once_the_file_is_put_back(root, tmp_path):
    before, path = contents(root), root / "src/a.py"
    runner = reviewed(root, edit("one", "1"), edit("two", "2"), store=tmp_path / "runs.db")
    runner.run("Go.", run_id="r")
    left, _ = path.read_text(), path.write_text("mine")
    assert "has been changed since" in runner.resume("r", "reject").error
    path.write_text(left)
    runner.resume("r", retry_failed=True)
    assert contents(root) == before


@pytest.mark.parametrize("shape", ["chain", "race", "map"])
def test_nested_sagas_take_back_all_that_their_agents_wrote_to_one_file(root, shape):
    before, turn = contents(root), threading.Semaphore(0)
    write_file = files(root, write=True)[3]

    def first(task):
        write_file("src/a.py", "first"), turn.release()
        return PatternResult("a", ok=shape == "chain" or not turn_after.acquire(timeout=60))

    def second(task):
        turn.acquire(timeout=60), write_file("src/a.py", "second"), turn_after.release()
        return "b"

    turn_after = threading.Semaphore(0)
    work = {
        "chain": PatternChain([Saga(first), second]),
        "race": Race([Saga(first), Saga(second)]),
        "map": Parallel([Saga(first), Saga(second)], min_ok=1),
    }[shape]
    runner = Runner(Saga(HITL(work)))
    waiting = runner.run("Go.")
    assert (root / "src/a.py").read_text() == "second"
    assert "undone" not in runner.resume(waiting, "reject").error
    assert contents(root) == before


def test_a_failed_trys_change_stays_if_the_winner_has_read_it(root, tmp_path):
    read = ToolCall("read_file", {"path": "src/a.py"})
    first = [read, edit("two", "2"), write("x", "scrap"), ConnectionError()]
    agent = ReActAgent(files(root, write=True), model=ScriptedModel([*first, read, "It is done."]))
    runner = Runner(Saga(HITL(Retry(agent, backoff=0))), store=tmp_path / "runs.db")
    assert runner.resume(runner.run("Go.").run_id, "approve").ok
    assert (root / "src/a.py").read_text() == "one\n2\nthree\n" and not (root / "scrap").exists()


def test_a_folder_goes_with_the_last_of_its_files_whichever_call_made_it(root):
    replies = [write("x", "n/x"), ConnectionError(), write("y", "n/y"), "Done."]
    agent, before = (
        ReActAgent(files(root, write=True), model=ScriptedModel(replies)),
        contents(root),
    )
    runner = Runner(Saga(HITL(Saga(Retry(agent, backoff=0)))))
    runner.resume(runner.run("Go."), "reject")
    assert contents(root) == before
