"""Any text as an answer and as a passage that it cites. The view runs and loads nothing."""

import re
from html.parser import HTMLParser

import atheris
from harness import fuzz

with atheris.instrument_imports(
    include=["brain._views", "brain.patterns._agents.sources", "markdown_it"]
):
    import markdown_it  # noqa: F401

    import brain._views.html  # noqa: F401
    from brain.patterns import RAGAgent
    from brain.testing import ScriptedModel

TAGS = "div span style details summary p a b em strong s code pre br hr blockquote ul ol li"
TAGS += " table thead tbody tr th td h1 h2 h3 h4 h5 h6"
ATTRIBUTES = "class style title open href target rel start dir tabindex role"
SEEDS = [
    "# Tea [1]\n\n> *a* **b** ~~c~~ [1, 2; 9] `[1]`\n\n3. d\n   - e\n\n---",
    '[a [1]](http://127.0.0.1/"b "c") <http://127.0.0.1/%3Cb%3E> [d](javascript:e) <f@example.com>',
    "![a](http://127.0.0.1/b.png) ![c](data:image/png;base64,AA) [1]\n\n[1]: http://127.0.0.1/",
    '<script>a</script><img src=b onerror="c"> &lt;d&#62; [1]" onclick="e \u202e',
    "| a | b |\n|:-|-:|\n| [1] | <b> |\n\n```html\n</code><style>@import 'c'</style>\n```",
    '{"a": [1], "b": "[2] \\" argv[0]"}',
]


class Inert(HTMLParser):
    def handle_starttag(self, tag, attrs):
        assert tag in TAGS.split(), tag
        for name, value in attrs:
            assert name in ATTRIBUTES.split() or name.startswith("aria-"), name
            assert name != "href" or re.match("(?i)https?://|mailto:", value), value
            assert name != "style" or not re.search(r"(?i)url\(|image|\\", value), value

    def handle_data(self, data):
        assert self.cdata_elem != "style" or not re.search(r"(?i)url\(|@import", data), data


def target(data):
    text = data.decode(errors="surrogateescape")
    hits = [{"text": f"Tea {text}", "source": text, "metadata": {"heading": text}}, "Gin"]
    result = RAGAgent(lambda query: hits, model=ScriptedModel(lambda _: f"{text} [2]")).run("Tea?")
    assert result.ok, result.error
    Inert().feed(result._repr_html_().encode().decode())


if __name__ == "__main__":
    fuzz(target, SEEDS)
