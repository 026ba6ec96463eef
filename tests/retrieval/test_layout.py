"""The order of a slide's boxes, the headers of tables in documents, and what is left unread."""

import io

import docx
import pptx
import pytest
from pptx.chart.data import XyChartData
from pptx.util import Cm

from brain.retrieval import Index
from tests.retrieval.test_office import saved, word
from tests.retrieval.test_sheets import SAMPLES, opened

PICTURE = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def slide_of(deck, layout=6):
    return deck.slides.add_slide(deck.slide_layouts[layout])


def add_box(shapes, text, *place):
    shapes.add_textbox(*map(Cm, place)).text = text


LAYOUTS = {
    "row": [("a", 1, 2.2, 5, 2), ("b", 8, 2, 5, 2), ("c", 1, 6, 12, 2)],
    "grid": [("a", 1, 2, 9, 3), ("b", 12, 2, 9, 3), ("c", 1, 6, 9, 3), ("d", 12, 6, 9, 3)],
    "labels": [("a", 1, 2, 3, 2), ("b", 5, 2, 15, 2), ("c", 1, 4, 3, 2), ("d" * 50, 5, 4, 15, 2)],
    "columns": [("a", 1, 2, 9, 1), ("b", 1, 4, 9, 8), ("c", 12, 2, 9, 1), ("d", 12, 4, 9, 8)],
    "beside a tall box": [("a", 1, 2, 9, 3), ("b", 1, 6, 9, 3), ("c", 12, 2, 9, 9)],
    "staggered": [("a", 1, 2, 9, 1), ("bb", 1, 3, 9, 4), ("c", 12, 2.6, 9, 1), ("dd", 12, 4, 9, 4)],
    "captions": [("a", 2, 6, 8, 2), ("b", 2, 8.2, 8, 2), ("c", 12, 6, 8, 2), ("d", 12, 8.2, 8, 2)],
    "figures": [("4", 1, 5, 7, 3), ("aa", 1, 8, 7, 1), ("7", 9, 5, 7, 3), ("bb", 9, 8, 7, 1)],
    "subtitle": [("a", 1, 3.5, 23, 1), ("b", 1, 5, 11, 9), ("c", 13, 5, 11, 9)],
    "close footnote": [("aa", 1, 2, 9, 9), ("bb", 12, 2, 9, 9), ("c", 1, 11, 9, 1)],
    "footnote": [("a", 1, 2, 9, 9), ("b", 12, 2, 9, 9), ("c", 1, 17, 9, 1)],
}


@pytest.mark.parametrize("boxes", LAYOUTS.values(), ids=LAYOUTS)
def test_boxes_come_in_reading_order(read, boxes):
    slide = slide_of(deck := pptx.Presentation(), 5)
    slide.shapes.title.text = "Tea"
    for box in reversed(boxes):
        add_box(slide.shapes, *box)
    assert read("a.pptx", saved(deck), "tea")[0].text.split() == [box[0] for box in boxes]


@pytest.mark.parametrize(
    "places",
    [
        [(x, y, 9, 1.5) for x in (2, 13) for y in (5, 8, 11)],
        [(x, y, 9, 1) for y in (5, 6, 7) for x in (2, 13)],
        [(2, 5, 5, 2), (8, 10, 5, 2), (14, 5, 5, 2), (20, 10, 5, 2)],
        [(x, y + down, 9, 1) for y in (4, 11) for x in (2, 13) for down in (0, 2)],
    ],
    ids=["columns", "rows", "zigzag", "quarters"],
)
def test_boxes_that_are_in_a_clean_order_stay_in_it(read, places):
    slide = slide_of(deck := pptx.Presentation(), 5)
    slide.shapes.title.text = "Tea"
    for number, place in enumerate(places):
        add_box(
            slide.shapes.add_group_shape().shapes if number == 1 else slide.shapes,
            f"{number}",
            *place,
        )
    assert read("a.pptx", saved(deck), "tea")[0].text.split() == list(map(str, range(len(places))))


def test_placeholders_are_where_their_layout_puts_them(read):
    slide = slide_of(deck := pptx.Presentation(), 4)
    for at, text in reversed(list(enumerate(["Tea", "For", "hot", "Against", "wet"]))):
        slide.placeholders[at].text = text
        slide.shapes.element.append(slide.placeholders[at].element)
    add_box(slide.shapes, "Source", 1, 18, 22, 1)
    assert (
        read("a.pptx", saved(deck), "tea")[0].text == "For\n\n- hot\n\nAgainst\n\n- wet\n\nSource"
    )


def test_a_box_moves_with_its_group(read):
    slide = slide_of(deck := pptx.Presentation())
    add_box((group := slide.shapes.add_group_shape()).shapes, "gin", 1, 1, 5, 1)
    add_box(slide.shapes, "tea", 1, 5, 5, 1)
    group.top = Cm(9)
    assert read("a.pptx", saved(deck), "tea")[0].text == "tea\n\ngin"


@pytest.mark.parametrize("name", ["deck.pptx", "deck.odp"])
def test_slides_that_libreoffice_saved(name):
    (hit,), _ = opened(SAMPLES / name)
    assert hit.text == "For\n\nIt is fast\n\nAgainst\n\nIt is loud"


def test_a_chart_has_its_points_and_all_its_titles(read):
    (data := XyChartData()).add_series("Heat").add_data_point(2, 77)
    kind = pptx.enum.chart.XL_CHART_TYPE.XY_SCATTER
    chart = slide_of(deck := pptx.Presentation()).shapes.add_chart(kind, 0, 0, 9, 9, data).chart
    chart.chart_title.text_frame.text = "Tea"
    chart.value_axis.axis_title.text_frame.text = "degrees"
    assert read("a.pptx", saved(deck), "tea")[0].text == "Tea, degrees\n\n | Heat\n2 | 77"


def test_slides_of_a_picture_and_embedded_files_are_named_but_no_logo(tmp_path):
    deck = pptx.Presentation()
    for title, size in ("Tea", 2), ("", 2), ("Gin", 15):
        shapes = slide_of(deck, 5).shapes
        shapes.title.text = title
        shapes.add_picture(io.BytesIO(PICTURE), 0, 0, Cm(size), Cm(size))
    deck.slides[0].shapes.add_ole_object(io.BytesIO(b"tea"), "Package", 0, 0, 9, 9)
    deck.save(tmp_path / "a.pptx")
    _, left_out = opened(tmp_path / "a.pptx")
    assert "fill slides 2, 3 are not read" in left_out and "embedded" in left_out


@pytest.mark.parametrize(("size", "is_named"), [(3, False), (18, True)])
def test_a_picture_that_fills_a_page_is_named(tmp_path, size, is_named):
    (document := word("")).add_picture(io.BytesIO(PICTURE), Cm(size), Cm(size))
    document.save(tmp_path / "a.docx")
    assert ("need OCR" in opened(tmp_path / "a.docx")[1]) == is_named


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>', "Tea [x]"),
        ('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>', "Tea [ ]"),
        ('<w:ddList><w:listEntry w:val="hot"/><w:listEntry w:val="cold"/></w:ddList>', "Tea hot"),
    ],
)
def test_a_form_in_word_shows_what_was_chosen(read, field, text):
    start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{field}</w:ffData></w:fldChar></w:r>'
    document = word(f'{start}<w:r><w:fldChar w:fldCharType="end"/></w:r>')
    assert read("a.docx", saved(document), "tea")[0].text == text


def test_rtf_has_its_footer_and_names_its_comments(tmp_path):
    (tmp_path / "a.rtf").write_bytes(rb"{\rtf1{\footer Draft\par}Tea{\*\annotation Why?}\par}")
    (hit,), left_out = opened(tmp_path / "a.rtf")
    assert hit.text == "Draft\n\nTea" and "comments" in left_out


def openings(file):
    """The first lines of a file's passages, when these are short."""
    with Index(passage_chars=100) as index:
        index.add_files(file)
        return [hit.text.partition("\n")[0] for hit in index.passages(str(file))]


def html_table(rows, file, first="<td>{}"):
    cells = (map((first if not at else "<td>{}").format, row) for at, row in enumerate(rows))
    file.write_text(f"<table>{''.join('<tr>' + ''.join(row) for row in cells)}</table>")


def word_table(rows, file, style=None, *, bold=False, repeat=False):
    table = (document := docx.Document()).add_table(len(rows), 2, style)
    for at, text in enumerate(cell for row in rows for cell in row):
        table.cell(*divmod(at, 2)).paragraphs[0].add_run(text).bold = bold and at < 2
    if repeat:
        table.rows[0]._tr.get_or_add_trPr().append(docx.oxml.OxmlElement("w:tblHeader"))
    document.save(file)


def slide_table(rows, file, *, styled=False):
    table = slide_of(deck := pptx.Presentation()).shapes.add_table(len(rows), 2, 0, 0, 9, 9).table
    table.first_row = styled
    for at, text in enumerate(cell for row in rows for cell in row):
        table.cell(*divmod(at, 2)).text = text
    deck.save(file)


WRITERS = {"a.html": html_table, "a.docx": word_table, "a.pptx": slide_table}


@pytest.mark.parametrize("name", WRITERS)
def test_a_header_opens_each_passage_but_a_forms_first_row_does_not(tmp_path, name):
    WRITERS[name](
        [("Gadget", "Watts"), *((f"Pot {'I' * n}", f"{n}") for n in range(15))],
        file := tmp_path / name,
    )
    assert len(found := openings(file)) > 1 and set(found) == {"Gadget | Watts"}
    labels = ["Supplier", "Customer", "Contact", "Address", "Project", "Owner"]
    WRITERS[name]([(label, f"Northwind {label[:3]} Ltd") for label in labels], file)
    assert len(found := openings(file)) == len(set(found)) > 1


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("a.html", {"first": "<th>{}"}),
        ("a.html", {"first": "<td><b>{}</b>"}),
        ("a.docx", {"bold": True}),
        ("a.docx", {"repeat": True}),
        ("a.docx", {"style": "Light List"}),
        ("a.pptx", {"styled": True}),
    ],
)
def test_a_header_that_only_its_formatting_shows(tmp_path, name, mark):
    rows = [("Beast", "Cry"), *((f"The great {c}-bird", f"{c}oo-{c}oo") for c in "bcdfgh")]
    WRITERS[name](rows, file := tmp_path / name)
    assert openings(file).count("Beast | Cry") == 1
    WRITERS[name](rows, file, **mark)
    assert len(found := openings(file)) > 1 and set(found) == {"Beast | Cry"}


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.docx", ("Column", "Type"), ("order{}_id", "int")),
        ("a.docx", ("Product", "2024-01"), ("Green tea", "{}")),
        ("a.html", ("Shoe", "38", "39", "40"), ("Boot", "{}", "7", "2")),
    ],
)
def test_a_long_tables_first_row_is_repeated(tmp_path, name, header, row):
    rows = ([cell.format(number) for cell in row] for number in range(30))
    WRITERS[name]([header, *rows], file := tmp_path / name)
    assert len(found := openings(file)) > 1 and set(found) == {" | ".join(header)}


def test_a_header_below_a_title_or_a_blank_row_is_repeated(read):
    rows = "".join(f"<tr><td>Pot<td>{n}" for n in range(300))
    page = f"<table><tr><td> <tr><th colspan=2>Shop<tr><td>Gadget<td>Watts{rows}</table>"
    hits = read("a.html", page, "pot")
    assert len(hits) > 1 and all(
        x.text.startswith("Shop | Shop\nGadget | Watts\nPot") for x in hits
    )


@pytest.mark.parametrize("name", ["letter.docx", "letter.odt"])
def test_tables_that_libreoffice_saved(name):
    (hit,), _ = opened(SAMPLES / name)
    assert hit.text.startswith(
        "Supplier | Northwind Ltd\nCustomer | Fernhill GmbH\nTerms | Net\n\n"
    )
    assert hit.text.endswith("Beast | Cry\nDog | Bark\nCat | Meow\n\nDraft")
