import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from brain.cli import main
from tests.serving.servers import command, free_port, until

APP = """
import os

def pay(task):
    with open("paid", "a") as log:
        print(task, file=log)
    return str(os.getpid())
"""


def test_workers_share_a_store(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    options = "app.py:pay", "--store", "runs.db", "--workers", "2"
    with command(tmp_path, free_port(), *options) as site, ThreadPoolExecutor(8) as pool:

        def ask(text, **headers):
            body = {"messages": [{"role": "user", "content": text}]}
            _, reply = site.send("/v1/chat/completions", body, **headers)
            return reply["choices"][0]["message"]["content"]

        until(lambda: len(set(pool.map(ask, "abcdefgh"))) == 2, 60)
        assert len(set(pool.map(lambda _: ask("once", idempotency_key="k"), range(16)))) == 1
    assert (tmp_path / "paid").read_text().count("once") == 1


def test_it_prints_a_link_with_a_new_reviewer_token_that_all_workers_take(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    log, tokens = tmp_path / "log", set()
    for workers in "12":
        options = "app.py:pay", "--store", "runs.db", "--workers", workers
        with log.open("w") as file, command(tmp_path, free_port(), *options, stderr=file) as site:
            [token] = re.findall(rf"review at {site.url}/#token=(\S+)", log.read_text())
            assert site.send("/runs")[0] == 401
            assert {site.send("/runs", token=token)[0] for _ in range(20)} == {200}
        tokens.add(token)
    assert len(tokens) == 2


def test_a_reviewer_token_that_was_given_is_not_printed(tmp_path):
    log, options = tmp_path / "log", ("writer", "--reviewer-token", "hunter2")
    with log.open("w") as file, command(tmp_path, free_port(), *options, stderr=file) as site:
        assert site.send("/runs", token="hunter2")[0] == 200
    assert "review at" in log.read_text() and "hunter2" not in log.read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "192.0.2.1"], "BRAIN_TOKEN"),
        (["--workers", "2"], "--store"),
        (["--context", "nothing"], "file.py:object"),
        (["--token", "a", "--reviewer-token", "a"], "equal"),
    ],
)
def test_a_wrong_set_up_is_told_before_it_listens(options, words):
    done = CliRunner().invoke(main, ["serve", "writer", *options], env={"BRAIN_TOKEN": None})
    assert (done.exit_code, words in done.output) == (2, True)
