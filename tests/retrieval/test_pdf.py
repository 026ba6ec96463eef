import base64
import io
import multiprocessing
import os
import runpy
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pypdf
import pytest
from PIL import Image
from pypdf import generic

from brain.retrieval import Index

SAMPLES = Path(__file__).with_name("samples") / "pdf"
MADE = runpy.run_path(str(SAMPLES / "make.py"))


def value(given):
    """Python's data as a PDF's. Text that starts with a slash is a name."""
    if isinstance(given, generic.PdfObject):
        return given
    if isinstance(given, dict):
        return generic.DictionaryObject({value(f"/{k}"): value(v) for k, v in given.items()})
    if isinstance(given, list):
        return generic.ArrayObject(map(value, given))
    if isinstance(given, str):
        return (generic.NameObject if given[:1] == "/" else generic.TextStringObject)(given)
    return generic.NumberObject(given)


def text(x, line, words, font="F"):
    """Draws words at x, on a line counted from the top."""
    return f"BT /{font} 10 Tf {x} {780 - 14 * line} Td ({words}) Tj ET\n"


def grid(rows, top=0, xs=(50, 200, 300, 400), font="F"):
    """What draws each cell, row by row."""
    return [
        [text(x, line, cell, font) if cell else "" for x, cell in zip(xs, row, strict=False)]
        for line, row in zip(count(top), rows)
    ]


def flat(rows):
    return "".join(cell for row in rows for cell in row)


def writer(*pages):
    fonts = {"F": "/Helvetica", "B": "/Helvetica-Bold", "C": "/Courier"}
    fonts = {k: {"Type": "/Font", "Subtype": "/Type1", "BaseFont": v} for k, v in fonts.items()}
    document = pypdf.PdfWriter()
    for drawing in pages:
        page, stream = document.add_blank_page(800, 800), generic.DecodedStreamObject()
        stream.set_data(drawing.encode())
        page[value("/Resources")] = value({"Font": fonts})
        page.replace_contents(stream.flate_encode())
    return document


@pytest.fixture
def added(tmp_path):
    """Gives a file's passages, and what the report says was left out."""

    def added(file, passage_chars=None):
        if isinstance(file, pypdf.PdfWriter):
            file.write(file := tmp_path / "a.pdf")
        with Index(passage_chars=passage_chars) as index:
            report = index.add_files(file)
            assert report.unreadable == {}
            return [hit.text for hit in index.passages(file)], "".join(report.partial.values())

    return added


@pytest.fixture
def lines(added):
    def lines(*pages):
        return [line for each in added(writer(*pages))[0] for line in each.split("\n") if line]

    return lines


def tabbed(rows):
    return ["\t".join(row).rstrip("\t") for row in rows]


def headers(passages, rows):
    """For each row, the last line above it in its passage that is not one of the rows."""
    found, rows = {}, set(tabbed(rows))
    for passage in passages:
        above = None
        for line in filter(None, passage.split("\n")):
            if line in rows:
                found[line] = above
            else:
                above = line
    assert found.keys() == rows
    return set(found.values())


HEADER = ["Item", "Town", "Debit", "Credit"]
ROWS = [[f"Tea {n}", "Oslo", *[f"{n},250", ""][:: (-1) ** n]] for n in range(1, 41)]
PROSE = [
    "The kettle is filled from the tap and then set",
    "on its base, where it stays until it boils",
]


@pytest.mark.parametrize("order", ["by rows", "by columns", "one column last", "backwards"])
def test_a_row_stays_whole_however_it_was_drawn(lines, order):
    cells = grid([HEADER, *ROWS[:8]])
    drawn = {
        "by rows": cells,
        "by columns": zip(*cells, strict=True),
        "one column last": [*([row[0], *row[2:]] for row in cells), [row[1] for row in cells]],
        "backwards": [row[::-1] for row in cells[::-1]],
    }
    assert lines(flat(drawn[order])) == tabbed([HEADER, *ROWS[:8]])


def test_a_table_of_words_that_was_drawn_by_columns_keeps_its_rows(lines):
    rows = [["Ana", "Oslo"], ["Bo", "Rome"], ["Cy", "Lima"], ["Di", "Bern"]]
    assert lines(flat(zip(*grid(rows), strict=True))) == tabbed(rows)


def test_digits_that_only_letter_spacing_parts_are_cells_of_their_own(lines):
    assert lines(
        "BT /F 10 Tf 50 700 Td (Tea) Tj 60 0 Td 30 Tc (02) Tj 0 Tc 41.2 0 Td (,248) Tj ET"
    ) == ["Tea 0\t2,248"]


@pytest.mark.parametrize("turn", ["0 1 -1 0 800 0", "-1 0 0 -1 800 800", "0 -1 1 0 0 800"])
def test_a_table_on_its_side_is_read_upright(lines, turn):
    assert lines(f"{turn} cm " + flat(grid([HEADER, *ROWS[:5]]))) == tabbed([HEADER, *ROWS[:5]])


@pytest.mark.parametrize("height", [1, 2, 5, 25])
@pytest.mark.parametrize("column", [PROSE, ["This is line one", "This is line two"]])
def test_columns_of_prose_are_read_one_after_the_other(added, column, height):
    left, right = (
        [f"{line} {side}{n}" for n in range(height) for line in column] for side in ("a", "b")
    )
    drawn = [
        text(x, n, line) for x, side in ((50, left), (400, right)) for n, line in enumerate(side)
    ]
    passages, _ = added(writer(flat(drawn)))
    assert " ".join(passages).split() == " ".join(left + right).split()


def test_a_table_beside_a_column_of_prose_takes_none_of_it(lines):
    prose = [text(50, n, line) for n, line in enumerate(PROSE * 5)]
    rows = [["Item", "Price"], *([f"Tea {n}", f"{n}.50"] for n in range(8))]
    assert lines(flat(prose) + flat(grid(rows, xs=(400, 500)))) == PROSE * 5 + tabbed(rows)


def test_a_title_that_was_drawn_last_is_read_first(lines):
    assert lines(flat(grid(ROWS[:3], top=3)) + text(50, 0, "Accounts"))[0] == "Accounts"


def test_typewritten_words_are_no_cells(lines):
    assert lines(text(50, 0, "PAY 1 250 TO ANA", "C")) == ["PAY 1 250 TO ANA"]


def test_each_passage_of_a_table_has_its_header_also_on_the_next_page(added):
    first = (
        text(50, 0, "Accounts") + flat(grid([HEADER, *ROWS[:25]], top=3)) + text(300, 50, "Page 1")
    )
    second = text(50, 0, "Accounts") + flat(grid(ROWS[25:], top=3))
    passages, _ = added(writer(first, second), 200)
    assert len(passages) > 4 and headers(passages, ROWS) == set(tabbed([HEADER]))


def test_a_header_of_over_half_a_passage_is_still_repeated(added):
    header = ["The item that was sold", "The town it went to", "Debit in euros", "Credit"]
    passages, _ = added(writer(flat(grid([header, *ROWS]))), 100)
    assert headers(passages, ROWS) == set(tabbed([header]))


@pytest.mark.parametrize("between", [0, 1, 3])
def test_a_second_table_has_its_own_header(added, between):
    header, rows = ["Name", "Age", "Pay"], [[f"Ana {n}", f"3{n}", f"{n}00"] for n in range(1, 25)]
    drawn = flat(grid([HEADER, *ROWS[:20]])) + flat(grid([header, *rows], top=21 + between))
    passages, _ = added(writer(drawn), 150)
    assert headers(passages, rows) == set(tabbed([header]))
    assert headers(passages, ROWS[:20]) == set(tabbed([HEADER]))


def test_another_table_on_the_next_page_gets_no_header_from_the_first(added):
    rows = [[f"Ana {n}", f"3{n}"] for n in range(5)]
    passages, _ = added(writer(flat(grid([HEADER, *ROWS])), flat(grid(rows, xs=(50, 600)))))
    assert headers(passages, rows) == {None}


@pytest.mark.parametrize("page", [0, 1])
def test_a_table_below_a_title_of_its_own_gets_no_header_from_the_one_before(added, page):
    rows = [[f"Kettle {n}", "Rome", "14", "2"] for n in range(5)]
    top = 0 if page else 10
    pages = [flat(grid([HEADER, *ROWS[:6]])), ""]
    pages[page] += text(50, top, "Office equipment that was bought this year")
    pages[page] += flat(grid(rows, top=top + 2))
    assert " ".join(added(writer(*filter(None, pages)), 100)[0]).count("Debit") == 2


def test_amounts_that_look_like_years_are_no_header(added):
    rows = [[f"Tea {n}", f"{n}01", f"{n}02"] for n in range(10, 40)]
    passages, _ = added(writer(flat(grid([["Item", "Net", "Tax"], *rows]))), 100)
    assert headers(passages, rows) == {"Item\tNet\tTax"}


def test_a_running_head_and_an_address_are_no_header(added):
    head = text(50, 0, "Fernhill Bank") + text(400, 0, "Account one")
    address = [text(x, n, "Dock Road") for x in (50, 300) for n in range(4, 8)]
    first = head + flat(address) + flat(grid([HEADER, *ROWS[:20]], top=8.5))
    passages, _ = added(writer(first, head + flat(grid(ROWS[20:], top=4))), 200)
    assert headers(passages, ROWS) == set(tabbed([HEADER]))
    assert [" ".join(passages).count(each) for each in ("Account one", "Dock Road")] == [2, 8]


def test_a_watermark_joins_no_rows(lines):
    mark = "BT /F 70 Tf 0.82 0.57 -0.57 0.82 250 700 Tm (DRAFT) Tj ET\n"
    table = [HEADER, *ROWS[:9]]
    assert lines(mark + flat(grid(table))) == ["DRAFT", *tabbed(table)]


@pytest.mark.parametrize("font", ["10 Tf .7 .7 -.7 .7", "10 Tf .5 -.87 .87 .5", "-10 Tf -1 0 0 -1"])
def test_text_at_any_angle_keeps_its_words_and_figures(lines, font):
    drawn = f"BT /F {font} 300 500 Tm (Tea H2 costs 1,250 euros) Tj ET"
    assert lines(drawn) == ["Tea H2 costs 1,250 euros"]


@pytest.mark.parametrize(
    ("drawn", "row"),
    [
        ("[(1,200) 5000 ($) -12000 (900) 4000 ($)] TJ", "$ 1,200\t$ 900"),
        ("/F 6 Tf 4 Ts (3) Tj /F 10 Tf 0 Ts (412) Tj", "³412"),
        ("(1.16) Tj /F 6 Tf 4 Ts (4,5) Tj", "1.16^(4,5)"),
        ("(920) Tj 19.3 0 Td (12 Elm St) Tj", "920 12 Elm St"),
        ("(Blue Sky Foods 2) Tj 73 0 Td (87) Tj", "Blue Sky Foods 2 87"),
        ("/C 10 Tf (12.5 112.0 1 250) Tj", "12.5\t112.0\t1 250"),
    ],
)
def test_figures_that_are_drawn_close_together_stay_apart(lines, drawn, row):
    assert lines(f"BT /F 10 Tf 100 700 Td {drawn} ET") == [row]


def test_a_column_that_is_empty_takes_no_values_from_the_next(lines):
    rows = [["State", "Fees", "Tax"], *([f"Area {n}", "", f"{n}9"] for n in range(1, 4))]
    drawn = grid(rows[:1], xs=(50, 150, 220)) + grid(rows[1:], top=1, xs=(50, 0, 270))
    assert lines(flat(drawn)) == tabbed(rows)


@pytest.mark.parametrize(("font", "colon"), [("B", ""), ("F", ":")])
def test_a_label_and_its_value_name_no_figures(added, font, colon):
    pairs = [("Applicant", "Ana Berg"), *((f"Cost {n}", f"{n}50") for n in range(20))]
    drawn = (text(50, n, a + colon, font) + text(200, n, b) for n, (a, b) in enumerate(pairs))
    assert " ".join(added(writer(flat(drawn)), 100)[0]).count("Applicant") == 1


def test_a_rule_of_dashes_leaves_a_header_with_its_rows(added):
    drawn = flat(grid([HEADER])) + text(50, 1, "-" * 120) + flat(grid(ROWS, top=2))
    assert headers(added(writer(drawn), 200)[0], ROWS) == set(tabbed([HEADER]))


def test_code_keeps_its_indents(lines):
    code = ["for cup in cups:", "    if cup.is_empty:", "        fill(cup)", "serve(cups)"]
    assert lines(flat(text(50, n, line, "C") for n, line in enumerate(code))) == code


def test_boxes_side_by_side_keep_their_own_lines(lines):
    boxes = {50: ["$4.2M", "Revenue"], 300: ["38%", "Margin"]}
    drawn = (text(x, n, line) for x, box in boxes.items() for n, line in enumerate(box))
    assert lines(flat(drawn)) == ["$4.2M", "Revenue", "38%", "Margin"]


def test_figures_that_all_but_touch_the_next_cell_stay_in_their_column(lines):
    rows = [["Item", "Qty", "Status"], *([f"Tea {n}", f"{n}", "open"] for n in range(1, 5))]
    drawn = grid(rows[:1], xs=(50, 150, 200)) + grid(rows[1:], top=1, xs=(50, 192, 200))
    assert lines(flat(drawn)) == tabbed(rows)


def test_a_damaged_drawing_is_named(added):
    document = writer(text(50, 0, "Tea"), flat(grid(ROWS)))
    stream = document.pages[1]["/Contents"].get_object()
    stream._data = stream._data[:100] + bytes(40) + stream._data[140:]
    assert "damaged in part" in added(document)[1]


@pytest.mark.parametrize(
    "first", [["Supplier", "Northwind"], ["Tea", "2019"], ["Total", "12"]], ids=" ".join
)
def test_a_first_row_that_is_no_header_is_not_repeated(added, first):
    rows = [[f"Field {n}", f"{n}" if first[1].isdigit() else "Fernhill"] for n in range(40)]
    passages, _ = added(writer(flat(grid([first, *rows]))), 100)
    assert sum(first[0] in passage for passage in passages) == 1


@pytest.mark.parametrize(
    ("header", "font", "cell"),
    [(["Name", "Town", "Team"], "B", "Oslo"), (["Sales", "2023", "2024"], "F", "1,250")],
)
def test_a_header_is_known_by_its_font_or_by_the_figures_below(added, header, font, cell):
    rows = [[f"Ana {n}", cell, cell] for n in range(30)]
    passages, _ = added(writer(flat(grid([header], font=font) + grid(rows, top=1))), 100)
    assert headers(passages, rows) == set(tabbed([header]))


@pytest.mark.parametrize("name", ["writer", "calc", "browser"])
def test_a_table_from_a_real_program_has_its_rows_under_their_header(added, name):
    passages, left_out = added(SAMPLES / f"{name}.pdf")
    assert (headers(passages, MADE["ROWS"]), left_out) == (set(tabbed([MADE["HEADER"]])), "")


def test_two_columns_from_a_real_program_keep_their_sentences(added):
    assert " ".join(MADE["SENTENCES"]) in " ".join(
        " ".join(added(SAMPLES / "writer.pdf")[0]).split()
    )


@pytest.mark.parametrize("name", ["scripts", "browser"])
@pytest.mark.parametrize("language", MADE["SCRIPTS"])
def test_other_scripts_are_read_as_they_were_typed(added, name, language):
    assert MADE["SCRIPTS"][language] in "\n".join(added(SAMPLES / f"{name}.pdf")[0]).split("\n")


def test_japanese_that_runs_down_the_page_is_read_in_order(added):
    assert added(SAMPLES / "vertical.pdf")[0] == [MADE["VERTICAL"]]


def test_text_that_ocr_laid_over_a_scan_may_have_wide_spaces(added):
    Image.new("L", (800, 800), "white").save(scan := io.BytesIO(), "PDF")
    words = [("Green ", "tea ", "5"), ("Black ", "tea ", "6")]
    document = writer("3 Tr " + flat(grid(words, xs=(50, 86, 200))))
    document.pages[0].merge_page(pypdf.PdfReader(scan).pages[0], over=False)
    assert added(document) == (["Green tea\t5\nBlack tea\t6"], "")


def test_the_scattered_labels_of_a_drawing_make_no_table_of_empty_cells(lines):
    labels = flat(text(20 * n, n // 2, "ab") for n in range(200))
    assert lines(labels) == ["ab ab"] * 100


@pytest.mark.parametrize("filled", [(0, 1), (1,), (0, 1, 2, 3), (1, 3)])
def test_values_that_were_stamped_on_a_form_follow_their_labels(lines, filled):
    labels, values = ["Name", "Town", "Team", "Job"], ["Ana", "Oslo", "Blue", "Cook"]
    labels = labels[: max(filled) + 1]
    form = [text(50, n, f"{label}: ______________________") for n, label in enumerate(labels)]
    stamps = [text(110, n - 0.1, values[n]) for n in filled]
    expected = [f"{label}: {values[n] * (n in filled)}".split() for n, label in enumerate(labels)]
    assert [line.split() for line in lines(flat(form + stamps))] == expected


def test_a_forms_fields_are_read_as_shown_and_beside_their_labels(added):
    labels = ["Surname", "Town", "Milk", "Sugar"]
    fields = [
        {"FT": "/Tx", "V": "Berg"},
        {"FT": "/Ch", "Ff": 1 << 17, "V": "b", "Opt": [["a", "Rome"], ["b", "Oslo"]]},
        {"FT": "/Btn", "V": "/Off", "AS": "/Off"},
        {"FT": "/Btn", "V": "/Yes", "AS": "/Yes"},
    ]
    document = writer(flat(text(50, 2 * n, label) for n, label in enumerate(labels)))
    notes = []
    for n, field in enumerate(fields):
        box = [120, 776 - 28 * n, 200, 790 - 28 * n]
        field |= {"Subtype": "/Widget", "T": f"f{n}", "Rect": box}
        notes.append(document.add_annotation(0, value(field)).indirect_reference)
    document.root_object[value("/AcroForm")] = value({"Fields": notes})
    assert added(document)[0] == [
        "Surname\tBerg\nTown\tOslo\nMilk\t[ ]\nSugar\t[x]\n\nf0: Berg\nf1: Oslo\nf3: Yes"
    ]


def test_a_comment_is_read_and_an_attachment_is_named(added):
    document = writer(text(50, 0, "Tea"))
    document.add_annotation(0, value({"Subtype": "/Text", "Contents": "Très chaud"}))
    document.add_attachment("bill.xml", b"<a/>")
    passages, left_out = added(document)
    assert passages == ["Tea\n\nComment: Très chaud"] and "'bill.xml' is not read" in left_out


def test_a_form_that_only_xfa_holds_is_named(added):
    document = writer(text(50, 0, "Please wait"))
    document.root_object[value("/AcroForm")] = value({"Fields": [], "XFA": []})
    document.root_object[value("/NeedsRendering")] = generic.BooleanObject(True)
    assert "XFA form is not read" in added(document)[1]


def test_a_scan_with_a_stamp_on_it_is_named(added):
    Image.new("L", (800, 800), "white").save(scan := io.BytesIO(), "PDF")
    document = writer(text(50, 0, "Tea"), text(50, 0, "Received 3 May"))
    document.pages[1].merge_page(pypdf.PdfReader(scan).pages[0], over=False)
    assert added(document)[1].startswith("page 2 has a large picture and little text")


def test_a_font_with_unknown_letters_is_named(added):
    document = writer(text(50, 0, "Tea"), "BT /F 10 Tf 50 700 Td <004100420043> Tj ET")
    glyphs = {"Type": "/Font", "Subtype": "/CIDFontType2", "BaseFont": "/X"}
    font = {"Type": "/Font", "Subtype": "/Type0", "Encoding": "/Identity-H", "BaseFont": "/X"}
    document.pages[1][value("/Resources")] = value(
        {"Font": {"F": font | {"DescendantFonts": [glyphs]}}}
    )
    assert added(document)[1].startswith("page 2 has a font that does not say what its letters are")


@pytest.mark.parametrize("way", ["twice", "as text", "encrypted"])
def test_a_drawing_that_unpacks_past_the_limit_is_refused(refusal, way):
    document = writer(text(50, 0, "Tea") + " " * 1_000_000)
    stream = document.pages[0]["/Contents"].get_object()
    if way == "encrypted":
        document.encrypt("", "owner", algorithm="AES-256")
    elif way == "twice":
        stream._data = zlib.compress(stream._data)
        stream[value("/Filter")] = value(["/FlateDecode"] * 2)
    else:
        stream._data = base64.a85encode(stream._data) + b"~>"
        stream[value("/Filter")] = value(["/ASCII85Decode", "/FlateDecode"])
    document.write(out := io.BytesIO())
    assert "unpacks to at least" in refusal("a.pdf", out.getvalue(), max_bytes=100_000)


def test_many_threads_may_read_pdfs_at_once(added):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(added, [SAMPLES / "calc.pdf"] * 16))
    assert results == [added(SAMPLES / "calc.pdf")] * 16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_while_a_pdf_is_read_can_read_one(added, tmp_path):
    expected = added(SAMPLES / "calc.pdf")
    writer(*[flat(grid(ROWS))] * 60).write(long := tmp_path / "long.pdf")

    def read():
        assert added(SAMPLES / "calc.pdf") == expected

    with ThreadPoolExecutor(1) as pool:
        pool.submit(added, long)
        time.sleep(0.03)
        (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
        child.join(60)
    assert child.exitcode == 0


@pytest.fixture
def misread(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared/data/misread"
    if not folder.is_dir():
        pytest.skip("the sample documents are not beside the project")
    return folder


def test_every_row_of_a_public_table_adds_up_to_its_total(added, misread, capfd):
    rows = []
    for passage in added(misread / "background-checks.pdf")[0]:
        table = [line.split("\t") for line in passage.split("\n") if line.count("\t") == 24]
        if table:
            assert (table[0][0], table[0][10], table[0][-1]) == (
                "State / Territory",
                "Handgun",
                "Totals",
            )
        rows += table[1:]
    assert len(rows) == 56 and capfd.readouterr() == ("", "")
    for name, *cells in rows:
        *counts, total = (int(cell.replace(",", "").replace(" ", "") or 0) for cell in cells)
        assert sum(counts) == total, name
    (florida,) = (row for row in rows if row[0] == "Florida")
    assert florida[9:12] == ["0", "2,248", "1,135"]


def test_the_other_public_pdfs_are_read_as_printed(added, misread):
    assert "\nBOLD TEXT SAMPLE\n" in added(misread / "fake-bold-sample.pdf")[0][0]
    form = "\n".join(added(misread / "testPDF_acroform3.pdf")[0])
    assert "aComboBox: comboItemB" in form and "Export" not in form
    left_out = added(misread / "testPDFPackage.pdf")[1]
    assert "'PDF1.pdf' is not read" in left_out and "'PDF2.pdf' is not read" in left_out
