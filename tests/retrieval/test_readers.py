import io
import json
import sys

import docx
import pypdf
import pytest
from pypdf.annotations import Link
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject, TextStringObject

SAMPLES = {
    "a.txt": "Müller’s crème brûlée costs €5.\n\nIt is “très bon”.\n",
    "a.md": "# Café\n\nMüller’s crème brûlée costs €5.\nReally.\n",
    "a.rst": "Café\n====\n\nMüller’s crème brûlée costs €5.\n",
    "a.py": "def f():\n    return 'crème'\n",
    "a.html": "<h1>Café</h1>\n<p>La crème\nbrûlée est très appréciée</p>\n",
    "a.csv": "dish,price\ncrème brûlée,€5\n",
    "a.jsonl": '{"dish": "crème brûlée"}\n{"dish": "thé"}\n',
    "a.ipynb": '{"cells": [\n{"cell_type": "markdown", "source": "crème"}]}\n',
}
SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "trailing spaces": lambda text: text.replace("\n", " \n").encode(),
    "no-break spaces": lambda text: text.replace(" brû", "\xa0brû").encode(),
    "colours": lambda text: text.replace("crème", "\x1b[32mcrème\x1b[0m").encode(),
}


def seen(hits):
    return [(hit.text, hit.metadata) for hit in hits]


@pytest.mark.parametrize("name", SAMPLES)
def test_however_a_file_was_saved_it_gives_the_same_hits(read, name):
    clean = seen(read(name, SAMPLES[name], "creme"))
    assert "crème" in clean[0][0]
    for way, save in SAVED.items():
        assert seen(read(name.upper(), save(SAMPLES[name]), "creme")) == clean, way


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Библиотека закрыта по понедельникам, а в остальные дни работает до вечера."),
        ("shift_jis", "東京の図書館は月曜日に休みます。ほかの日は夜まで開いています。"),
        ("cp1252", "A informação não está disponível — “ação”……… você já viu?"),
        ("cp1252", "Er sagte: „Das macht Spaß“ und ging nach Hause."),
        ("cp1252", "The sign said “CAFÉ” in red letters."),
        (
            "cp1252",
            "From São Paulo via Zürich, Málaga and Tromsø to Besançon, Genève and A Coruña.",
        ),
        ("cp1252", "¿Dónde está la señora? ¡Qué día! Aquí cuesta 5 £, según él, en el 1º piso."),
        (
            "cp1252",
            "Èlise a été très déçue : où est passé le gâteau ? À côté du maître, peut-être.",
        ),
        ("cp1252", "Søren købte blåbær og æbler på vej hjem, før færgen sejlede til Ærø."),
        ("cp1250", "Łódź czy Gdańsk? Żaden. Książka leży na półce, więc weź ją ze sobą."),
        ("cp1250", "Knihovna je v pondělí zavřená, ale v úterý můžete přijít až do večera."),
        ("cp1250", "A könyvtár hétfőn zárva van, de kedden késő estig működik, és fűtött."),
        ("cp1254", "Kütüphane pazartesi kapalıdır, diğer günler akşama kadar açık kalır."),
        (
            "cp1257",
            "Bibliotēka šodien ir slēgta, bet rīt viņa strādā līdz vēlai naktij, ļoti ērti.",
        ),
    ],
)
def test_older_encodings_are_recognised(read, encoding, text):
    assert read("a.txt", text.encode(encoding), text)[0].text == text


def test_utf8_is_recognised_however_late_its_first_accent_comes(read):
    assert "crème" in read("a.txt", "Plain words.\n\n" * 20_000 + "crème", "creme")[0].text


def test_front_matter_gives_the_title(read):
    hits = read("a.Md", '---\ntitle: "Guide"\n---\n# Tea\nHot.', "guide")
    assert seen(hits) == [("Hot.", {"title": "Guide", "heading": "Tea"})]


@pytest.mark.parametrize("name", ["a.txt", "a.py"])
def test_a_hash_outside_markdown_is_no_heading(read, name):
    assert seen(read(name, "# tea\nx = 1", "tea")) == [("# tea\nx = 1", {})]


def test_rst_sections_nest(read):
    hits = read(
        "a.rst", "=====\n Tea\n=====\n\nGreen\n-----\nMild.\n\nBlack\n-----\n\nBold.", "tea"
    )
    assert seen(hits) == [
        ("Mild.", {"heading": "Green", "heading_path": "Tea > Green"}),
        ("Bold.", {"heading": "Black", "heading_path": "Tea > Black"}),
    ]


def test_html_gives_what_a_visitor_reads(read):
    page = """<title>Shop</title><style>p {}</style><nav><a>Home</a></nav><script>x = "<p>"</script>
        <h2>Tea<a>¶</a></h2><p>Fresh &amp; <b>h</b>ot<p>Next<ul><li>one<li>two</ul>
        <table><tr><th>kind<th>price<tr><td><p>green</p><td>5</table><pre>a\n  b</pre>"""
    text = "Fresh & hot\n\nNext\n\none\ntwo\n\nkind | price\ngreen | 5\n\na\n  b"
    assert seen(read("a.html", page, "shop")) == [(text, {"title": "Shop", "heading": "Tea"})]


@pytest.mark.parametrize("mess", ["<nav>" * 30 + "</nav>" * 30, "<nav><main>", "<td>", "<p>1 <a "])
def test_html_with_tags_left_open_keeps_its_text(read, mess):
    assert read("a.html", f"{mess}tea", "tea")[0].text.endswith("tea")


def test_html_is_read_in_the_encoding_it_declares(read):
    page = '<meta charset="iso-8859-2"><p>Příliš čaje'.encode("iso-8859-2")
    assert read("a.html", page, "caje")[0].text == "Příliš čaje"


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ('name,note\nAna,"tea, hot"\nBo,gin\n', 2),
        ("name;note\nAna;tea, hot\nBo;gin, cold\n", 2),
        ("name\tnote\nAna\ttea, hot\n", 2),
        ("sep=;\nname;note\nAna;tea, hot\n", 2),
        ('Staff,\n,\nname, note\n\nAna, "tea, hot"\nBo, gin\n', 5),
    ],
)
def test_a_csv_row_keeps_its_column_names(read, content, row):
    assert seen(read("a.csv", content, "tea")) == [("name: Ana\nnote: tea, hot", {"row": row})]


def test_a_csv_with_no_header_or_a_huge_cell_loses_nothing(read):
    assert read("a.csv", "1,tea\n2,gin\n", "tea")[0].text == "1\ntea"
    assert read("a.csv", "a,b\nx," + "word " * 50_000 + "tea", "tea")[0].text.endswith("tea")


def test_a_csv_that_was_pasted_from_a_chat_loses_its_fence(read):
    hits = read("a.csv", "```csv\ndish,price\ntea,5\n```\n", "dish csv")
    assert [hit.text for hit in hits] == ["dish: tea\nprice: 5"]


def test_an_open_quote_in_a_csv_is_named(refusal):
    assert refusal("a.csv", b'a,b\n1,"x\n2,y\n') == "a quote in row 2 is never closed"


def test_json_records_are_read_as_text_and_a_bad_line_as_it_is(read):
    lines = '{"a": {"b": "th\\u00e9 tea"}, "n": 1.50, "t": ["x", true], "z": null}\n\n{"cut": "tea'
    assert {hit.metadata["row"]: hit.text for hit in read("a.jsonl", lines, "tea")} == {
        1: "a.b: thé tea\nn: 1.50\nt: x, true",
        3: '{"cut": "tea',
    }
    assert seen(read("a.json", '[{"a": 1},\n {"a": "tea"}]', "tea")) == [("a: tea", {"row": 2})]


def test_a_file_with_no_json_record_is_refused(refusal):
    assert "line 1 is not JSON" in refusal("a.jsonl", b"hello\n")


def test_a_notebook_gives_prose_code_and_results_but_no_images(read):
    result = {"data": {"text/plain": ["42"], "image/png": "AAAA"}}
    cells = [
        {"cell_type": "markdown", "source": ["# Tea\n", "Brew. ![x](data:image/png;base64,AAAA)"]},
        {"cell_type": "code", "source": ["# hot\n", "brew()"], "outputs": [result]},
    ]
    hits = read("a.ipynb", json.dumps({"cells": cells}), "tea")
    assert seen(hits) == [("Brew. ![x]()\n\n```\n# hot\nbrew()\n```\n\n42", {"heading": "Tea"})]


def pdf(*pages, password=None):
    def entries(**given):
        return DictionaryObject({NameObject(f"/{name}"): each for name, each in given.items()})

    writer = pypdf.PdfWriter()
    font = entries(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in (page.replace("\n", ") Tj 0 -20 Td (") for page in pages):
        page, stream = writer.add_blank_page(300, 300), DecodedStreamObject()
        stream.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = entries(Font=entries(F=font))
        page.replace_contents(stream.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(out := io.BytesIO())
    return out.getvalue()


@pytest.mark.parametrize("password", [None, ""])
def test_pdf_passages_have_their_page(read, password):
    hits = read("a.PDF", pdf("Gin.", "", "Green tea.", password=password), "tea")
    assert seen(hits) == [("Green tea.", {"page": 3})]


@pytest.mark.parametrize(
    ("drawn", "text"),
    [
        ("/F 8 Tf 43 4 Td (6) Tj /F 12 Tf 5 -4 Td", "Dose 10⁶ cells"),
        ("/F 8 Tf 4 Ts (-4) Tj /F 12 Tf 0 Ts", "Dose 10⁻⁴ cells"),
        ("ET BT /F 8 Tf 63 204 Td (6) Tj ET BT /F 12 Tf 68 200 Td", "Dose 10⁶ cells"),
        ("/F 8 Tf 150 4 Td (6) Tj /F 12 Tf", "Dose 10 6 cells"),
        ("/F 8 Tf (6) Tj /F 12 Tf", "Dose 106 cells"),
        ("/F 8 Tf 0 -14 Td (6) Tj /F 12 Tf", "Dose 10\n6 cells"),
    ],
)
def test_a_small_raised_number_in_a_pdf_is_an_exponent(read, drawn, text):
    [hit] = read("a.pdf", pdf(f"Dose 10) Tj {drawn} ( cells"), "dose")
    assert hit.text.split(" ") == text.split(" ")


def test_a_spans_style_means_what_the_tag_would(read):
    page = """<p>Dose 10<span style="color: red; VERTICAL-ALIGN: super"><span>6</span></span> in
        H<span style="vertical-align:sub">2</span>O, <span style="text-decoration:line-through"
        >$5</span> <span style="color: red">$4</span></span>"""
    assert read("a.html", page, "dose")[0].text == "Dose 10⁶ in H₂O, ~~$5~~ $4"


def test_a_notebook_whose_long_result_is_cut_is_reported_as_read_in_part(index, tmp_path):
    cell = {"cell_type": "code", "source": "train()", "outputs": [{"text": "loss 1\n" * 1000}]}
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell]}))
    [reason] = index.add_files(tmp_path / "a.ipynb").partial.values()
    assert "5,000 characters" in reason


def test_a_pdf_that_cannot_be_read_says_why(refusal, monkeypatch):
    assert "password" in refusal("a.pdf", pdf("Tea.", password="secret"))
    assert "OCR" in refusal("a.pdf", pdf(""))
    assert "damaged" in refusal("a.pdf", pdf("Tea.")[:200])
    reason = refusal("a.pdf", pdf("tea " * 50_000), max_bytes=10_000)
    assert "unpacks" in reason and "max_bytes=10_000" in reason
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert "`docs` extra" in refusal("a.pdf", b"%PDF")


def test_docx_gives_headings_tables_and_tracked_changes_as_accepted(read):
    document = docx.Document()
    document.add_heading("Tea", 1)
    paragraph = document.add_paragraph("Serve it ")
    for tag, word in (("del", "cold"), ("ins", "hot")):
        xml = f"<w:{tag} {docx.oxml.ns.nsdecls('w')}><w:r><w:t>{word}</w:t></w:r></w:{tag}>"
        paragraph._p.append(docx.oxml.parse_xml(xml))
    table = document.add_table(2, 2)
    for at, text in enumerate(["kind", "price", "green", "5"]):
        table.cell(*divmod(at, 2)).text = text
    document.sections[0].footer.paragraphs[0].text = "Draft"
    document.save(out := io.BytesIO())
    text = "Serve it hot\n\nkind | price\ngreen | 5"
    assert seen(read("a.docx", out.getvalue(), "tea")) == [(text, {"heading": "Tea"})]
    assert seen(read("a.docx", out.getvalue(), "draft")) == [("Draft", {})]


def test_pdf_pages_without_text_are_named(index, tmp_path, caplog):
    (tmp_path / "a.pdf").write_bytes(pdf("Tea.", "", "Gin.", ""))
    report = index.add_files(tmp_path)
    assert str(report).startswith("1 added, 0 unchanged, 0 removed, 0 unreadable, 1 partial\n")
    assert "a.pdf: pages 2, 4 have no text" in str(report) and "pages 2, 4" in caplog.text


@pytest.mark.parametrize(
    ("drawn", "text"),
    [
        ("Tea is em- \nployed.", "Tea is employed."),
        ("Tea is well-\nknown, so well-known.", "Tea is well-known, so well-known."),
        ("Tea is non-\nEnglish.", "Tea is non-English."),
        ("Tea in 1990-\n1995.", "Tea in 1990-\n1995."),
    ],
)
def test_a_word_that_a_pdf_line_broke_is_joined(read, drawn, text):
    assert read("a.pdf", pdf(drawn), "tea")[0].text == text


def test_a_pdf_gives_its_filled_fields_and_links(read):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Tea order")))
    values = {
        "Name": TextStringObject("Ana"),
        "Milk": NameObject("/Yes"),
        "Gin": NameObject("/Off"),
    }
    for name, value in values.items():
        field = {"/Subtype": NameObject("/Widget"), "/T": TextStringObject(name), "/V": value}
        writer.add_annotation(0, DictionaryObject({NameObject(k): v for k, v in field.items()}))
    writer.add_annotation(0, Link(rect=(0, 0, 9, 9), url="https://example.com"))
    writer.write(out := io.BytesIO())
    text = "Tea order\n\nName: Ana\nMilk: Yes\nLink: https://example.com"
    assert seen(read("a.pdf", out.getvalue(), "ana")) == [(text, {"page": 1})]


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("10<sup>-4</sup> H<sub>2</sub>O x<sup>n+1</sup> 2<sup>nd</sup>", "10⁻⁴ H₂O x^(n+1) 2nd"),
        ("<del>4</del> <s>5</s> <ins>6</ins>", "~~5~~ 6"),
        (
            '<a href="https://example.com/a">shop</a> <a href="b">b</a>',
            "shop (https://example.com/a) b",
        ),
        ('<ol start="3"><li>a<ol type="i"><li>b</ol><li><p>c</ol>', "3. a\n\ni. b\n\n4. c"),
        ("<math><mfrac><mn>1</mn><mrow><mi>a</mi><mi>b</mi></mrow></mfrac></math>", "(1)/(ab)"),
        (
            "<table><tr><th>a<th>b<th>c<tr><td rowspan=2>1<td>2<td rowspan=2>3<tr><td>4"
            "<tr><td colspan=2>5<td>6|7</table>",
            "a | b | c\n1 | 2 | 3\n1 | 4 | 3\n5 | 5 | 6\\|7",
        ),
    ],
)
def test_html_keeps_what_formatting_means(read, page, text):
    assert read("a.html", f"<title>Tea</title>{page}", "tea")[0].text == text


def test_html_cells_that_span_past_the_limit_are_refused(refusal):
    page = b"<table><tr><td rowspan=0 colspan=999999>tea" + b"<tr>" * 100
    assert "max_bytes=10_000" in refusal("a.html", page, max_bytes=10_000)


@pytest.mark.parametrize("matter", ["# note\n\ntitle: Guide\n", "\ntitle: Guide\n", "# note\n", ""])
def test_a_comment_in_front_matter_is_no_heading(read, matter):
    (hit,) = read("a.md", f"---\n{matter}---\nTea.", "tea")
    assert hit.metadata == ({"title": "Guide"} if "title" in matter else {})


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("kind,cost,\n,net,tax\ntea,5,1\n", "kind: tea\ncost / net: 5\ncost / tax: 1"),
        (
            ",2023,,2024,\nkind,Q1,Q2,Q1,Q2\ntea,1,2,3,4\n",
            "kind: tea\n2023 / Q1: 1\n2023 / Q2: 2\n2024 / Q1: 3\n2024 / Q2: 4",
        ),
        ("Item,Cost,\nkind,net,tax\ntea,5,1\n", "Item / kind: tea\nCost / net: 5\nCost / tax: 1"),
        ("kind,price,\ntea,$5,new\ngin,$6,old\n", "kind: tea\nprice: $5\nnew"),
        ("kind,note,\ntea,hot,new\ngin,cold,old\n", "kind: tea\nnote: hot\nnew"),
    ],
)
def test_a_second_header_row_joins_the_first(read, content, text):
    assert [hit.text for hit in read("a.csv", content, "tea")] == [text]


@pytest.mark.parametrize("words", [5, 60, 150, 500])
@pytest.mark.parametrize("form", [".. py:data:: {}\n\n", ".. option:: {}\n   :new:\n\n", "{}\n"])
def test_an_rst_definition_stays_with_its_name(read, form, words):
    body = "   " + "word " * words + "\n\n   Default: value{}\n\n"
    text = "".join(form.format(f"NAME{n}") + body.format(n) for n in range(5))
    for n in range(5):
        (hit,) = read("a.rst", text, f"value{n}")
        assert hit.text.partition(f"value{n}")[0].rpartition("NAME")[2].startswith(str(n))


def test_an_rst_member_has_its_class_and_ends_where_its_indent_does(read):
    text = f".. class:: Pot\n\n   .. method:: pour\n\n      {'word ' * 400}spout\n\n   Handle."
    assert read("a.rst", text, "spout")[0].text.startswith(".. class:: Pot\n   .. method:: pour\n")
    assert read("a.rst", text, "handle")[0].text.endswith(".. class:: Pot\n   Handle.")


@pytest.mark.parametrize("section", ["<![CDAmT[a]]>", "<![ 1]>", "<![if !lists]><![endif]>"])
def test_a_marked_section_in_a_page_is_a_comment(read, section):
    assert read("a.html", f"<p>Tea {section}and gin</p>", "tea")[0].text == "Tea and gin"
