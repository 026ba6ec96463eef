import io
import sys
import zipfile

import docx
import openpyxl
import pptx
import pytest

from brain.retrieval import Index

W = docx.oxml.ns.nsdecls("w", "r")


def saved(document):
    document.save(out := io.BytesIO())
    return out.getvalue()


def packed(parts):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return out.getvalue()


def unpacked(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def seen(hits):
    return [(hit.text, hit.metadata) for hit in hits]


def word(xml):
    """A document of one paragraph, in which this follows the word "Tea"."""
    document = docx.Document()
    document.add_paragraph("Tea ")._p.extend(docx.oxml.parse_xml(f"<w:p {W}>{xml}</w:p>"))
    return document


def run(text, look=""):
    return f"<w:r><w:rPr>{look}</w:rPr><w:t>{text}</w:t></w:r>"


BOX = f"<w:txbxContent><w:p>{run('boxed')}</w:p></w:txbxContent>"
FRACTION = "<f><num><r><t>1</t></r></num><den><r><t>2</t></r></den></f>"


@pytest.mark.parametrize(
    ("xml", "text"),
    [
        (run("10") + run("-4", '<w:vertAlign w:val="superscript"/>'), "Tea 10⁻⁴"),
        (run("CO") + run("2", '<w:vertAlign w:val="subscript"/>'), "Tea CO₂"),
        (run("1") + run("st", '<w:vertAlign w:val="superscript"/>'), "Tea 1st"),
        (run("free", "<w:strike/>"), "Tea ~~free~~"),
        ("<w:r><w:t>A</w:t><w:noBreakHyphen/><w:t>7</w:t></w:r>", "Tea A-7"),
        (
            f"<w:r><w:ruby><w:rt>{run('ちゃ')}</w:rt><w:rubyBase>{run('茶')}</w:rubyBase></w:ruby></w:r>",
            "Tea 茶",
        ),
        (f"<w:sdt><w:sdtContent>{run('filled')}</w:sdtContent></w:sdt>", "Tea filled"),
        (f"<w:r><w:pict>{BOX}</w:pict></w:r>", "Tea\n\nboxed"),
        (f'<oMath xmlns="{docx.oxml.ns.nsmap["m"]}">{FRACTION}</oMath>', r"Tea $\frac{1}{2}$"),
    ],
)
def test_word_keeps_what_formatting_means(read, xml, text):
    assert read("a.docx", saved(word(xml)), "tea")[0].text == text


def test_word_gives_links_comments_footnotes_and_headers(read):
    document = word('<w:r><w:footnoteReference w:id="2"/></w:r>')
    kinds = docx.opc.constants.RELATIONSHIP_TYPE
    note = f'<w:footnote w:id="2"><w:p>{run("Green.")}</w:p></w:footnote>'
    notes = f"<w:footnotes {W}>{note}</w:footnotes>"
    name = docx.opc.packuri.PackURI("/word/footnotes.xml")
    part = docx.opc.part.Part(name, "application/xml", notes.encode(), document.part.package)
    document.part.relate_to(part, kinds.FOOTNOTES)
    document.add_comment(document.paragraphs[0].runs[0], "Too hot?", "Ana")
    header = document.sections[0].header
    for owner, paragraph in ((document, document.add_paragraph()), (header, header.paragraphs[0])):
        address = f"https://example.com/{type(owner).__name__.strip('_')}"
        id = owner.part.relate_to(address, kinds.HYPERLINK, is_external=True)
        link = f'<w:hyperlink {W} r:id="{id}">{run("Shop")}</w:hyperlink>'
        paragraph._p.append(docx.oxml.parse_xml(link))
    assert read("a.docx", saved(document), "tea")[0].text.split("\n\n") == [
        "Tea [^1]",
        "[^1]: Green.",
        "Comment by Ana: Too hot?",
        "Shop (https://example.com/Document)",
        "Shop (https://example.com/Header)",
    ]


def test_word_numbers_its_headings_by_their_styles(read):
    document = docx.Document()
    levels = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="decimal"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for n, text in enumerate(["%1.", "%1.%2."])
    )
    numbering = document.part.numbering_part.element
    abstract = f'<w:abstractNum {W} w:abstractNumId="90">{levels}</w:abstractNum>'
    numbering.insert(0, docx.oxml.parse_xml(abstract))
    id = numbering.add_num(90).numId
    for n in range(2):
        own = document.styles[f"Heading {n + 1}"].element.pPr.get_or_add_numPr()
        own.get_or_add_ilvl().val, own.get_or_add_numId().val = n, id
    document.styles.add_style("Clause", 1).base_style = document.styles["Heading 2"]
    document.add_heading("Rules", 0)
    document.add_heading("Drinks", 1)
    document.add_heading("Gin", 2)
    document.add_paragraph("Tea", "Clause")
    document.add_paragraph("Steep it.", "List Number")
    (hit,) = read("a.docx", saved(document), "steep")
    assert (hit.text, hit.metadata["heading_path"]) == (
        "1. Steep it.",
        "Rules > 1. Drinks > 1.2. Tea",
    )


def test_a_merged_cell_leaves_the_others_in_their_columns(read):
    document = docx.Document()
    table = document.add_table(3, 3)
    table.cell(1, 0).merge(table.cell(2, 1)).text = "tea"
    for at, text in {0: "a", 1: "b", 2: "c", 5: "5", 8: "6"}.items():
        table.cell(*divmod(at, 3)).text = text
    assert (
        read("a.docx", saved(document), "tea")[0].text == "a | b | c\ntea | tea | 5\ntea | tea | 6"
    )


def deck():
    slides = pptx.Presentation()
    first = slides.slides.add_slide(slides.slide_layouts[1])
    first.shapes.title.text, first.placeholders[1].text = "Tea", "Hot"
    first.notes_slide.notes_text_frame.text = "Smile."
    slides.slides.add_slide(slides.slide_layouts[6])
    box = slides.slides.add_slide(slides.slide_layouts[6]).shapes.add_textbox(0, 0, 9, 9)
    box.text = "Gin, 5 m"
    power = box.text_frame.paragraphs[0].add_run()
    power.text = "3"
    power.font._element.set("baseline", "30000")
    return slides


def test_slides_are_numbered_as_shown_also_when_blank_untitled_or_moved(read):
    slides = deck()
    assert seen(read("a.pptx", saved(slides), "tea")) == [
        ("- Hot\n\nSmile.", {"slide": 1, "heading": "Tea"})
    ]
    assert seen(read("a.pptx", saved(slides), "gin")) == [("Gin, 5 m³", {"slide": 3})]
    order = slides.element.sldIdLst
    order.insert(0, order[2])
    assert read("a.pptx", saved(slides), "tea")[0].metadata["slide"] == 2


def test_the_tool_names_the_slide_and_a_filter_picks_it(index, tmp_path):
    deck().save(tmp_path / "a.pptx")
    index.add_files(tmp_path)
    found = index.as_tool(where={"slide": 3}).invoke({"query": "tea gin"})
    assert found.endswith("a.pptx, slide 3\nGin, 5 m³") and "Hot" not in found


@pytest.mark.parametrize(("name", "make"), [("a.docx", lambda: word("")), ("a.pptx", deck)])
def test_strict_open_xml_reads_alike(read, name, make):
    parts = unpacked(data := saved(make()))
    for kind in (b"wordprocessingml", b"presentationml", b"drawingml", b"officeDocument"):
        old, new = b"schemas.openxmlformats.org/%b/2006" % kind, b"purl.oclc.org/ooxml/" + kind
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    assert seen(read(name, packed(parts), "tea")) == seen(read(name, data, "tea")) != []


def test_a_sheets_rows_have_their_columns_names_and_their_numbers(read):
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Prices"
    rows = [["Our list"], ["kind", "cost"], [None, "net", "tax"], ["tea", 5, 0.25], [None, 6, 0.5]]
    for number, row in enumerate(rows, 3):
        for column, value in enumerate(row, 2):
            sheet.cell(number, column, value).number_format = "0%" if column == 4 else "General"
    for cells in ("B3:D3", "B4:B5", "C4:D4", "B6:B7"):
        sheet.merge_cells(cells)
    sheet.row_dimensions[7].hidden = True
    assert seen(read("a.xlsx", saved(book), "tea")) == [
        ("kind: tea\ncost / net: 5\ncost / tax: 25%", {"sheet": "Prices", "row": 6}),
        ("kind: tea\ncost / net: 6\ncost / tax: 50%", {"sheet": "Prices", "row": 7}),
    ]
    book.create_sheet("Stock")["A1"] = "None left"
    assert seen(read("a.xlsx", saved(book), "stock")) == [
        ("None left", {"sheet": "Stock", "row": 1})
    ]


def test_what_a_workbook_does_not_show_is_named(index, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["tea", "=1+1"])
    book.create_sheet("Pay").append(["gin"])
    book["Pay"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    (left_out,) = index.add_files(tmp_path).partial.values()
    assert "'Pay' is hidden" in left_out and "no saved result" in left_out
    assert [hit.text for hit in index.search("tea gin")] == ["tea"]


def opendocument(kind, body, styles=""):
    spaces = {"o": "office", "t": "text", "b": "table", "d": "drawing", "s": "style"}
    names = " ".join(
        f'xmlns:{k}="urn:oasis:names:tc:opendocument:xmlns:{v}:1.0"' for k, v in spaces.items()
    )
    content = f"<o:body><o:{kind}>{body}</o:{kind}></o:body>"
    return packed(
        {
            "mimetype": f"application/vnd.oasis.opendocument.{kind}",
            "content.xml": f"<o:document-content {names}>{content}</o:document-content>",
            "styles.xml": f"<o:document-styles {names}>{styles}</o:document-styles>",
        }
    )


def test_opendocument_text_has_its_exponents_comments_and_footer(read):
    styles = (
        '<o:styles><s:style s:name="up"><s:text-properties s:text-position="super 58%"/></s:style>'
        "</o:styles><s:footer><t:p>Draft</t:p></s:footer>"
    )
    body = (
        "<t:p>Tea<o:annotation><t:p>Why?</t:p></o:annotation>"
        ' m<t:span t:style-name="up">2</t:span></t:p>'
    )
    (hit,) = read("a.odt", opendocument("text", body, styles), "tea")
    assert hit.text == "Tea m²\n\nComment: Why?\n\nDraft"


def test_opendocument_slides_and_rows_are_numbered(read):
    pages = "<d:page/><d:page><d:frame><d:text-box><t:p>Tea</t:p></d:text-box></d:frame></d:page>"
    assert seen(read("a.odp", opendocument("presentation", pages), "tea")) == [
        ("Tea", {"slide": 2})
    ]
    table = (
        '<b:table b:name="Stock"><b:table-row b:number-rows-repeated="4"><b:table-cell/>'
        "</b:table-row><b:table-row><b:table-cell><t:p>Tea</t:p></b:table-cell></b:table-row></b:table>"
    )
    hits = read("a.ods", opendocument("spreadsheet", table), "tea")
    assert seen(hits) == [("Tea", {"sheet": "Stock", "row": 5})]


@pytest.mark.parametrize("name", ["a.rtf", "a.doc", "a.txt", "a.odd"])
def test_rtf_is_read_under_any_name(read, name):
    rtf = rb"{\rtf1\ansi{\fonttbl{\f0 Arial;}}Tea cr\'e8me 10{\super -4} g\par}"
    assert seen(read(name, rtf, "tea arial")) == [("Tea crème 10⁻⁴ g", {})]


def test_an_epub_is_read_by_its_chapters(read):
    book = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": "<container"
        ' xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
        '<rootfiles><rootfile full-path="a.opf"/></rootfiles></container>',
        "a.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
        '<item id="a" href="a.xhtml"'
        ' media-type="application/xhtml+xml"/></manifest>'
        '<spine><itemref idref="a"/></spine></package>',
        "a.xhtml": '<html xmlns="http://www.w3.org/1999/xhtml"><body><h1>Tea</h1>'
        "<p>H<sub>2</sub>O</p></body></html>",
    }
    assert seen(read("a.epub", packed(book), "h2o")) == [("H₂O", {"heading": "Tea"})]


@pytest.mark.parametrize("name", ["a.docx", "a.pptx", "a.xlsx", "a.odt", "a.epub"])
def test_a_file_that_unpacks_past_the_limit_is_refused(refusal, name):
    bomb = packed({"word/document.xml": " " * 1_000_000})
    assert "unpacks to at least 1,000,000" in refusal(name, bomb, max_bytes=10_000)


def test_a_part_that_lies_about_its_size_is_refused(refusal):
    bomb = packed({"word/document.xml": " " * 1_000_000})
    lying = bomb.replace((1_000_000).to_bytes(4, "little"), (10).to_bytes(4, "little"))
    assert "damaged" in refusal("a.docx", lying, max_bytes=10_000)


def test_cells_that_repeat_past_the_limit_are_refused(refusal):
    row = (
        '<b:table-row b:number-rows-repeated="9000">'
        "<b:table-cell><t:p>Tea</t:p></b:table-cell></b:table-row>"
    )
    sheet = opendocument("spreadsheet", f"<b:table>{row}</b:table>")
    assert "max_bytes=10_000" in refusal("a.ods", sheet, max_bytes=10_000)


def test_an_office_file_that_cannot_be_read_says_why(refusal, monkeypatch):
    assert "damaged" in refusal("a.docx", saved(word(""))[:900])
    assert "not what its name says" in refusal("a.xls", b"<table><tr><td>tea")
    assert "ZIP archive" in refusal("a.pptx", packed({"a.txt": "tea"}))
    assert "no text" in refusal("a.docx", saved(docx.Document()))
    locked = {"META-INF/manifest.xml": "<manifest:encryption-data/>"}
    assert "password" in refusal("a.odt", packed(unpacked(opendocument("text", "")) | locked))
    monkeypatch.setitem(sys.modules, "anydoc", None)
    assert "`docs` extra" in refusal("a.docx", saved(word("")))


@pytest.mark.parametrize("name", ["a.msg", "a.pages", "a.fodt", "a.ps", "a.zip", "a.png"])
def test_a_format_without_a_reader_is_refused_by_name(refusal, name):
    assert f"no reader for {name[1:]} (" in refusal(name, b"words that would pass for text")


def test_the_sample_documents_are_read_rightly(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared/data/documents"
    if not folder.is_dir():
        pytest.skip("the sample documents are not beside the project")
    expected = {
        "word_tables.docx": "Cell 1.0 | Merged Cell 1.1 1.2 | Merged Cell 1.1 1.2 | Cell 1.3",
        "example_04.html": "Row 1 & 2, Col 1 (rowspan) | Row 2, Col 2 & 3 (colspan)",
        "formatting.html": "x² + y³",
        "equations.docx": r"2.2\times{10}^{-4}",
        "unit_test_headers_numbered.docx": "2.3.8.1. First sub-item",
        "docx_comments.docx": "Anonymous feedback",
        "Strict.docx": "Some text",
        "libreoffice-form.pdf": "First Name: Alice",
        "table-multi-row-column-cells-actual.csv": "Results / Time to complete: 1199 sec",
        "fake-doc.rtf": "Row 1, Cell 1 | Row 1, Cell 2",
        "stanley-cups.xlsx": "Team: Flyers\nLocation: PHI",
        "fake-power-point-table.pptx": "Red | Green | Blue",
    }
    with Index() as index:
        assert index.add_files(folder).unreadable == {}
        for name, text in expected.items():
            hits = index.search(text, 50, where={"source": (folder / name).as_posix()})
            assert any(text in hit.text for hit in hits), name
