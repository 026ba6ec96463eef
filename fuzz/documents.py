"""Any bytes as a document of text. It is indexed, or refused for a reason that its reader gives."""

import atheris
from harness import damaged, fuzz, indexed

PARSERS = ["brain.retrieval._readers", "brain.retrieval._documents", "brain._files.text"]
with atheris.instrument_imports(include=PARSERS):
    import brain.retrieval._files  # noqa: F401

HTML = """<title>Tea</title><h1>A<sup>2</sup></h1><ol start="3"><li><a href="/b">b</a><ul><li>c</ol>
<table><caption>d</caption><tr><th colspan="2">e<tr><td rowspan="2">f<td><img alt="g"></table>
<pre>h</pre><p hidden>i</p><script>j</script><dl><dt>k<dd>&#233;<br><s>l</s></dl><![CDATA[m]]>"""
MAIL = """From: =?utf-8?q?Ren=C3=A9?= <r@example.com>\nSubject: =?utf-8?b?VGVh?=
Content-Type: multipart/mixed; boundary=a\n\n--a\nContent-Type: multipart/alternative; boundary=b
\n--b\nContent-Type: text/plain; charset=latin-1\nContent-Transfer-Encoding: base64\n\nVGVh\n--b
Content-Type: text/html; charset*=utf-8''utf-8\n\n<p>Tea</p>\n--b--\n--a
Content-Disposition: attachment; filename*0*=utf-8''a%20b; filename*1=".txt"\n\nc\n--a
Content-Type: message/rfc822\n\nSubject: d\n\n>From e\n--a--\n"""
SEEDS = {
    "md": "---\ntitle: Tea\n---\n# A\n\nb\n===\n\n```py\n# c\n```\n\n| d | e |\n|-|-|\n| 1 | 2 |\n",
    "rst": "===\nTea\n===\n\nA\n-\n\n.. code:: py\n\n   b\n\n.. _c: d\n\ne::\n\n  :ref:`f <g>`\n",
    "html": HTML,
    "csv": 'sep=;\nname;price\n"Tea;\n""hot""";3\n;\nGin;5;6\n',
    "eml": MAIL,
    "mbox": f"From r@example.com Mon Jan 1 10:00:00 2024\n{MAIL}\n" * 2,
    "json": '{"data": [{"title": "Tea", "text": "a", "b": {"c": [1, null]}}, {"text": "d"}]}',
    "jsonl": '{"title": "Tea", "text": "a"}\n[1]\n"b"\n',
    "ipynb": '{"cells": [{"cell_type": "markdown", "source": ["# Tea"]}, {"cell_type": "code", '
    '"source": "a", "outputs": [{"text": ["b"]}, {"data": {"text/plain": "c"}}]}]}',
    "txt": "Tea. " * 250 + "\n\n茶。\r\n",
    "py": "def tea():\n    pass\n\n\nclass Gin:\n    pass\n",
}
SUFFIXES = list(SEEDS)


def target(data):
    suffix, content = SUFFIXES[sum(data[:1]) % len(SUFFIXES)], data[1:]
    if suffix in ("json", "ipynb"):
        source = atheris.FuzzedDataProvider(content[::-1])
        content = damaged(content.decode(errors="replace"), source).encode()
    reason = indexed(f"a.{suffix}", content)
    # These words stand for an error that no reader foresaw. JSON does have a wrong form.
    assert "not what its name says (" not in reason or suffix in ("json", "jsonl", "ipynb"), reason


if __name__ == "__main__":
    fuzz(target, [bytes([number]) + seed.encode() for number, seed in enumerate(SEEDS.values())])
