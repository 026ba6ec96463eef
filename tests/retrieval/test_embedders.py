import copy
import inspect
import json
import os
import random
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from brain.errors import ConfigError
from brain.retrieval import Index

TOPICS = [("car", "automobile"), ("doctor", "physician"), ("tea", "brew")]

needs_onnx = pytest.mark.skipif(sys.version_info >= (3, 15), reason="onnxruntime has no wheel")


def topics(texts):
    return [[sum(word in text for word in topic) for topic in TOPICS] for text in texts]


def ids(hits):
    return [hit.id for hit in hits]


@pytest.mark.parametrize("with_numpy", [True, False])
def test_meaning_and_words_both_find_passages(monkeypatch, with_numpy):
    if not with_numpy:
        monkeypatch.setitem(sys.modules, "numpy", None)
    index = Index(embedder=topics)
    for text in ("a car", "a doctor", "error E42"):
        index.add(text, id=text)
    assert ids(copy.deepcopy(index).search("automobile")) == ["a car"]
    assert ids(index.search("E42")) == ["error E42"]
    assert index.search("") == []
    index.delete("a car")
    assert index.search("automobile") == []


def test_one_chance_word_does_not_beat_a_paraphrase():
    index = Index(embedder=topics)
    index.add("my car", id="car")
    index.add("a cheap hat", id="hat")
    assert ids(index.search("cheap used automobile")) == ["car", "hat"]


def test_where_and_fairness_hold_for_meaning_too():
    index = Index(embedder=topics)
    index.add("".join(f"# Part {n}\ncar\n" for n in range(200)), id="long", metadata={"u": "ann"})
    index.add("the doctor's car, a red one", id="bob", metadata={"u": "bob"})
    assert ids(index.search("automobile", 1, where={"u": "bob"})) == ["bob"]
    assert "bob" in ids(index.search("automobile"))


@pytest.mark.parametrize(
    ("built", "opened", "message"),
    [
        (topics, None, "built with the function topics"),
        (topics, "local", "cannot be used with embedder='local'"),
        (None, topics, "built with no embedder"),
        (lambda texts: topics(texts), lambda texts: [[0, 1, 0]] * len(texts), "other vectors"),
    ],
)
def test_an_index_refuses_another_embedder(tmp_path, built, opened, message):
    with Index(tmp_path / "i.db", embedder=built) as index:
        index.add("car")
    with pytest.raises(ConfigError, match=message):
        Index(tmp_path / "i.db", embedder=opened)
    with Index(tmp_path / "i.db", embedder=built) as index:
        assert len(index.search("car")) == 1


@pytest.mark.parametrize("vector", [[0, 1, 0], [1, 0]])
def test_a_function_that_changed_under_its_name_is_refused(tmp_path, vector):
    def changed(texts):
        return [vector] * len(texts)

    changed.__name__ = "topics"
    with Index(tmp_path / "i.db", embedder=topics) as index:
        index.add("# Top\ncar")
    with Index(tmp_path / "i.db", embedder=changed) as index:
        for call in (index.add, index.search):
            with pytest.raises(ConfigError, match="other vectors"):
                call("car")


def test_the_first_writer_of_a_new_file_decides_its_embedder(tmp_path):
    with Index(tmp_path / "i.db", embedder=topics) as first, Index(tmp_path / "i.db") as second:
        first.add("car")
        with pytest.raises(ConfigError, match="no embedder"):
            second.add("tea")


@pytest.mark.parametrize("result", [None, [], [1.0], [[]], [["1"]], [[float("nan")]], [[1], [1]]])
def test_a_bad_embedding_is_explained_and_the_old_document_stays(result):
    index = Index(embedder=lambda texts: result if texts == ["new"] else topics(texts))
    index.add("old", id="a")
    with pytest.raises(ConfigError, match="one list of finite numbers for each text"):
        index.add("new", id="a")
    assert ids(index.search("old")) == ["a"]


def test_an_unchanged_file_is_not_embedded_again(tmp_path):
    embedded = []
    index = Index(embedder=lambda texts: embedded.extend(texts) or topics(texts))
    for _ in range(2):
        (tmp_path / "a.md").write_text("car")
        index.add_files(tmp_path)
    assert embedded == ["car"]


def test_a_providers_embeddings_are_used_by_name(monkeypatch):
    class Embeddings(BaseHTTPRequestHandler):
        def do_POST(self):
            texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
            data = [{"index": n, "embedding": each} for n, each in enumerate(topics(texts))]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    with HTTPServer(("127.0.0.1", 0), Embeddings) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        try:
            index = Index(embedder="openai:text-embedding-3-small")
            index.add("a car", id="car")
            assert ids(copy.deepcopy(index).search("automobile")) == ["car"]
        finally:
            server.shutdown()


@pytest.mark.local
@needs_onnx
def test_the_local_embedder_finds_a_paraphrase_and_is_remembered_offline(tmp_path):
    keywords, query = Index(), "doctor recommends sleep"
    with Index(tmp_path / "i.db", embedder="local") as hybrid:
        for index in (keywords, hybrid):
            index.add("The physician told her to rest in bed.", id="rest")
            index.add("Interest rates rose again in March.", id="rates")
            index.add("图书馆周一关门。", id="library")
        assert keywords.search(query) == []
        assert hybrid.search(query)[0].id == "rest"
        assert hybrid.search("火车很挤") == []
    code = f"from brain.retrieval import *; print(Index('i.db').search({query!r})[0].id)"
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=offline)
    assert found.strip() == b"rest"


@pytest.mark.local
@needs_onnx
def test_hybrid_search_is_no_worse_than_keywords_on_xquad(shared_data):
    def found(index):
        for document in shared_data("xquad_docs.jsonl"):
            index.add(document["text"], id=document["id"])
        questions = shared_data("xquad_questions.jsonl")
        return sum(each["doc"] in ids(index.search(each["task"])) for each in questions)

    assert found(Index(embedder="local")) >= found(Index())


def test_a_search_by_meaning_sees_each_change_of_any_process(tmp_path):
    def elsewhere(change):
        code = (
            "import sys; from brain.retrieval import Index\n"
            f"TOPICS = {TOPICS}\n{inspect.getsource(topics)}"
            f"Index(sys.argv[1], embedder=topics).{change}"
        )
        subprocess.run([sys.executable, "-c", code, tmp_path / "i.db"], check=True)

    with Index(tmp_path / "i.db", embedder=topics) as index:
        index.add("a car", id="a")
        assert ids(index.search("automobile")) == ["a"]
        elsewhere("add('a doctor', id='a')")  # the new passage takes the old one's key
        assert index.search("automobile") == []
        index.add("my car", id="a")
        assert ids(index.search("automobile")) == ["a"]
        elsewhere("delete('a')")
        assert index.search("automobile") == []


def test_kept_vectors_give_what_reading_them_all_gives(monkeypatch):
    def angles(texts):
        return [[1 + zlib.crc32(text.encode()) % 40 * (text != "zebra"), 9] for text in texts]

    def found(where):
        return [(hit.id, hit.text) for hit in index.search("zebra", 4, where=where)]

    rng, index = random.Random(0), Index(embedder=angles)
    for step in range(200):
        id = str(rng.randrange(12))
        if rng.random() < 0.3:
            index.delete(id)
        else:
            text = "".join(f"# {n}\nNote {step}.\n" for n in range(rng.randrange(1, 6)))
            index.add(text, id=id, metadata={"odd": step % 2})
        where = rng.choice([None, {"odd": 1}, {"odd": 0, "heading": "1"}])
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "numpy", None)
            expected = found(where)
        assert found(where) == expected
