"""Which name each value of a sheet or a CSV file gets, and what else a sheet holds."""

from pathlib import Path

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from brain.retrieval import Index
from tests.retrieval.test_office import opendocument, packed, saved, unpacked

SAMPLES = Path(__file__).parent / "samples/office"
LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def opened(file):
    """A file's passages, and what the report says was left out."""
    with Index() as index:
        report = index.add_files(file)
        assert report.unreadable == {}
        return index.passages(str(file)), "".join(report.partial.values())


@pytest.fixture
def rows(tmp_path):
    """Gives the passages of a sheet, with `/` between them and `, ` between their lines."""

    def rows(content, name="a.xlsx"):
        data = saved(content.parent) if hasattr(content, "parent") else content
        (tmp_path / name).write_bytes(data)
        return " / ".join(hit.text.replace("\n", ", ") for hit in opened(tmp_path / name)[0])

    return rows


def sheet_of(grid):
    sheet = openpyxl.Workbook().active
    for row in grid.split("/"):
        sheet.append([int(cell) if cell.isdigit() else cell or None for cell in row.split(",")])
    return sheet


def linking(parts, name, kind, target, xml):
    """The workbook with one more part, to which the part `name` in `xl` refers."""
    folder, _, file = f"xl/{name}".rpartition("/")
    links = f"{folder}/_rels/{file}.rels"
    empty = b'<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
    link = f'<Relationship Id="{kind}" Type="{LINKS}/{kind}" Target="/xl/{target}"/>'
    start = parts.get(links, empty).removesuffix(b"</Relationships>")
    return parts | {links: start + link.encode() + b"</Relationships>", f"xl/{target}": xml}


STAFF, NAMED_STAFF = "Employee,Salary/Ana,50", "Employee: Ana, Salary: 50"
FORM = "Supplier,Northwind Ltd/Customer,Fernhill GmbH"
BARE_FORM = "Supplier, Northwind Ltd / Customer, Fernhill GmbH"
GRIDS = {
    "gap": (f"{STAFF}//Gadget,Watts/Pot,14", f"{NAMED_STAFF} / Gadget: Pot, Watts: 14"),
    "no gap": (f"{STAFF}/Product,Price/Pot,14", f"{NAMED_STAFF} / Product: Pot, Price: 14"),
    "no gap, and no usual words": (
        f"{STAFF}/Bo,Unpaid/Cy,14/Di,Unpaid/Ed,Abroad",
        f"{NAMED_STAFF} / Employee: Bo, Salary: Unpaid / Employee: Cy, Salary: 14"
        " / Employee: Di, Salary: Unpaid / Employee: Ed, Salary: Abroad",
    ),
    "title between": (
        f"{STAFF}/In the shop/Gadget,Watts/Pot,14",
        f"{NAMED_STAFF} / In the shop / Gadget: Pot, Watts: 14",
    ),
    "wider": (
        f"{STAFF}/Gadget,Hue,Watts/Pot,red,14",
        f"{NAMED_STAFF} / Gadget: Pot, Hue: red, Watts: 14",
    ),
    "words below figures": (
        f"{STAFF}//Beast,Cry/Dog,Bark/Cat,Meow",
        f"{NAMED_STAFF} / Beast, Cry / Dog, Bark / Cat, Meow",
    ),
    "words below words": (
        "Name,City/Ana,Oslo//Product,Colour/Pot,Red//Zoo/Beast,Cry/Dog,Bark",
        "Name: Ana, City: Oslo / Product: Pot, Colour: Red / Zoo / Beast, Cry / Dog, Bark",
    ),
    "other years": (
        "Region,2023,2024/North,1,2//Country,2021,2022/Peru,5,6",
        "Region: North, 2023: 1, 2024: 2 / Country: Peru, 2021: 5, 2022: 6",
    ),
    "figures with no header": (f"{STAFF}//1,2,3/4,5,6", f"{NAMED_STAFF} / 1, 2, 3 / 4, 5, 6"),
    "side by side": (
        "Employee,Salary,,Product,Price/Ana,50,,Pot,14/Bo,60",
        f"{NAMED_STAFF} / Employee: Bo, Salary: 60 / Product: Pot, Price: 14",
    ),
    "side by side with a name in common": (
        "Employee,Salary,,Role,Salary/Ana,50,,Cook,14/Bo,6,,Vet,9",
        f"{NAMED_STAFF} / Employee: Bo, Salary: 6 / Role: Cook, Salary: 14 / Role: Vet, Salary: 9",
    ),
    "narrower": (
        "Item,Qty,Cost/Tea,1,2/Gadget,Watts/Pot,14/Lamp,9",
        "Item: Tea, Qty: 1, Cost: 2 / Gadget: Pot, Watts: 14 / Gadget: Lamp, Watts: 9",
    ),
    "one other year": (f"{STAFF}//Gadget,2024/Pot,14", f"{NAMED_STAFF} / Gadget, 2024 / Pot, 14"),
    "beside and lower": (
        f"{STAFF},,Watts,Price/,,,9,14",
        f"{NAMED_STAFF} / Watts: 9, Price: 14",
    ),
    "spacer and blank row": (
        "Region,Q1,,Q2,Q3/North,1,,2,3//South,4,,5,6",
        "Region: North, Q1: 1, Q2: 2, Q3: 3 / Region: South, Q1: 4, Q2: 5, Q3: 6",
    ),
    "words that go on": (
        "Name,City/Ana,Oslo//Bo,Rome/Cy,Rome",
        "Name: Ana, City: Oslo / Name: Bo, City: Rome / Name: Cy, City: Rome",
    ),
    "words that may not go on": (
        "Name,City/Ana,Oslo//Beast,Cry/Dog,Bark",
        "Name: Ana, City: Oslo / Beast, Cry / Dog, Bark",
    ),
    "subtotals": (
        "Item,Qty,Cost/Fig,1,2/Subtotal,,2//Drinks/Tea,3,4/,Total,6/Source: the till",
        "Item: Fig, Qty: 1, Cost: 2 / Item: Subtotal, Cost: 2 / Drinks"
        " / Item: Tea, Qty: 3, Cost: 4 / Total, Cost: 6 / Source: the till",
    ),
    "remarks among figures": (
        "Name,Score/Ana,TBD/Bo,5/Cy,sold out/Di,2000",
        "Name: Ana, Score: TBD / Name: Bo, Score: 5 / Name: Cy, Score: sold out"
        " / Name: Di, Score: 2000",
    ),
    "note among records": (
        "a,b,c,d/x,1,2,3/# Low,Mid,High/y,4,5,6",
        "a: x, b: 1, c: 2, d: 3 / a: # Low, b: Mid, c: High / a: y, b: 4, c: 5, d: 6",
    ),
    "repeated header": (f"{STAFF}/{STAFF}", f"{NAMED_STAFF} / {NAMED_STAFF}"),
    "double spaced": (
        "Name,City//Ana,Oslo//Bo,Rome",
        "Name: Ana, City: Oslo / Name: Bo, City: Rome",
    ),
    "two columns of words": ("Country,Capital/Peru,Lima", "Country: Peru, Capital: Lima"),
    "three columns of words": ("Tier,Laut,Heim/Kuh,Muh,Stall", "Tier: Kuh, Laut: Muh, Heim: Stall"),
    "empty column": ("Employee,Salary,Bonus/Ana,50", f"{NAMED_STAFF} / Bonus"),
    "groups of words": (
        "Details,,Value/Name,City,Pay/Ana,Oslo,5",
        "Details / Name: Ana, Details / City: Oslo, Value / Pay: 5",
    ),
    "no header": ("Ana,a@x.org,IT/Bo,b@x.org,HR", "Ana, a@x.org, IT / Bo, b@x.org, HR"),
    "form": (FORM, BARE_FORM),
    "form of figures": (
        "Customer,Fernhill/Tax,20/Total,120",
        "Customer, Fernhill / Tax, 20 / Total, 120",
    ),
    "form of four columns": (
        "Supplier,Northwind,Contact,Ana/Customer,Fernhill,City,Oslo",
        "Supplier, Northwind, Contact, Ana / Customer, Fernhill, City, Oslo",
    ),
    "invoice": (
        f"{FORM}/Item,Qty,Cost/Tea,1,2/Approved by,Ana//Bank,Fjord/Terms,Net",
        f"{BARE_FORM} / Item: Tea, Qty: 1, Cost: 2 / Approved by, Ana / Bank, Fjord / Terms, Net",
    ),
    "a field below dates": (
        "Date,Item,Cost/2024-03-01,Tea,2/Approved by,Ana",
        "Date: 2024-03-01, Item: Tea, Cost: 2 / Approved by, Ana",
    ),
    "a field with a colon": (
        "Item,Shop,Cost/Tea,Deli,2/Approved by:,Ana",
        "Item: Tea, Shop: Deli, Cost: 2 / Approved by:, Ana",
    ),
    "spaced fields above a table": (
        "Data Source,World Indicators//Last Updated,2024-01-01//Country,Code,Size/Peru,PE,5",
        "Data Source, World Indicators / Last Updated, 2024-01-01"
        " / Country: Peru, Code: PE, Size: 5",
    ),
    "one field above a table": (
        "Customer,Fernhill/Item,Qty,Cost/Tea,1,2",
        "Customer, Fernhill / Item: Tea, Qty: 1, Cost: 2",
    ),
}


@pytest.mark.parametrize(("grid", "expected"), GRIDS.values(), ids=GRIDS)
def test_each_value_has_its_own_name_or_none(rows, grid, expected):
    assert rows(sheet_of(grid)) == expected
    assert rows(grid.replace("/", "\n").encode(), "a.csv") == expected


ORDINARY = {
    "words among figures": "Runner,Lap 1,Lap 2/Ana,4,8/Bo,DNF,DNS/Cy,6,7/Di,5,9",
    "usual words among figures": "Plan,Basic,Pro/Price,10,20/Support,Email,Phone/Projects,3,50",
    "words among times": "Day,Opens,Closes/Mon,09:00,17:00/Tue,Closed,Closed/Wed,09:00,17:00",
    "usual words as values": "Name,Title,Department/Ana,Cook,Legal/Bo,Product Owner,Customer Team",
    "records like two header rows": "table,column,type,note/items,price,int,/items,name,date,Key",
    "schema": "column_name,data_type/id,integer/name,text/email,text",
    "tasks": "Task,Owner/Book room,Ana/Send invoice,Bo/Call client,Cy",
    "translations": "key,en,de,fr/name,Name,Name,Nom/save,Save,Speichern,Enregistrer",
    "names with digits": "team1,team2,winner/Schalke 04,Bayern,Bayern/Köln,Mainz 05,Köln",
    "addresses": "Name,Address 1,Address 2,Town/Ana,Flat 2,Unit 4,Leeds/Bo,Rose Cottage,,York",
    "figures where a form has labels": "Feature,Basic,Pro,Plus/Seats,1,10,Any/SSO,No,No,Yes",
    "German": "Vorname,Nachname,Abteilung,Raum/Anna,Müller,Einkauf,A12/Bernd,Kurz,IT,Empfang",
    "French": "Terme,Définition/API,Interface/RAM,Mémoire vive",
    "Japanese": "氏名,部署/山田,営業/佐藤,総務",
    "letters": "Q,A/Open on Sunday?,No/Do you ship?,Yes",
    "a long list of words": "Beast,Cry/" + "/".join(f"Bird {n},Coo" for n in range(20)),
    "months": "Gadget,2024-01/Tea,81/Gin,64",
    "ranges": "Region,0-14,15-64,65+/North,10,20,30",
    "percentages": "name,mean,25%,50%/age,3,2,4",
    "years with remarks": "Country,2019,2020 (est.),2021*/Peru,733,109,363",
    "a column with nothing": "id,name,,city,zip/1,Ana,,Leeds,100/2,Bo,,York,200",
    "only a first cell": "Name,Phone,Email/Ana,555-1234,a@x.org/Bo,,/Cy,555-9999,c@x.org",
}


@pytest.mark.parametrize("grid", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_tables_first_row_names_all_its_values(rows, grid):
    names, *records = (row.split(",") for row in grid.split("/"))
    pairs = (zip(names, record, strict=True) for record in records)
    expected = " / ".join(", ".join(f"{k}: {v}" for k, v in each if v) for each in pairs)
    assert rows(sheet_of(grid)) == expected
    assert rows(grid.replace("/", "\n").encode(), "a.csv") == expected


FORMS = {
    "a word above figures": "Project,Apollo/Budget,100/Spent,40/Left,60",
    "a company above figures": "Fournisseur,Nordvent SARL/Effectif,40/Agences,6",
    "German": "Antragsteller,Anna Müller,Abteilung,Einkauf/Reiseziel,Hamburg,Zweck,Messe",
    "Finnish": "Toimittaja,Pohjatuuli/Asiakas,Saniainen",
    "six columns": "Ship:,Aurora,Flag:,Peru,Port:,Callao/Tons:,500,Crew:,12,Hull:,Steel",
    "colons": "Ship:,Aurora/Tons:,500/Crew:,12",
    "long": "Laiva,Aurora/" + "/".join(f"Osa {n},{n if n % 2 else 'ehjä'}" for n in range(30)),
    "beside an address": "Northwind,,Invoice No,1042/1 High St,,Date,2024-01-02/Leeds,,Due,Now",
}


@pytest.mark.parametrize("grid", FORMS.values(), ids=FORMS)
def test_a_form_gets_no_names(rows, grid):
    expected = " / ".join(", ".join(filter(None, row.split(","))) for row in grid.split("/"))
    assert rows(sheet_of(grid)) == expected
    assert rows(grid.replace("/", "\n").encode(), "a.csv") == expected


def test_a_long_table_keeps_its_names_past_a_row_of_words(rows):
    grid = "Name,Low,High\n" + "".join(f"N{n},{n},{n}\n" for n in range(250))
    found = rows(f"{grid}Ana,Sold,Gone\nBo,1,2\nItem,Qty,Cost\nTea,3,4".encode(), "a.csv")
    assert found.endswith("Name: Bo, Low: 1, High: 2 / Item: Tea, Qty: 3, Cost: 4")


def embolden(cells):
    for cell in cells:
        cell.font = Font(bold=True)


@pytest.mark.parametrize(
    "mark",
    [
        lambda sheet: embolden(sheet[2]),
        lambda sheet: sheet.add_table(Table(displayName="Beasts", ref="A2:B4")),
        lambda sheet: setattr(sheet.auto_filter, "ref", "A2:B2"),
        lambda sheet: setattr(sheet, "freeze_panes", "A3"),
        lambda sheet: setattr(sheet, "print_title_rows", "1:2"),
    ],
)
def test_what_the_file_records_shows_a_header(rows, mark):
    sheet = sheet_of("/Beast,Cry/Dog,Bark/Cat,Meow")
    assert rows(sheet) == "Beast, Cry / Dog, Bark / Cat, Meow"
    mark(sheet)
    assert rows(sheet) == "Beast: Dog, Cry: Bark / Beast: Cat, Cry: Meow"


def test_declared_tables_may_touch(rows):
    sheet = sheet_of("Beast,Cry/Dog,Bark,Gem,Hue/Tree,Leaf,Ruby,Red/Oak,Lobed")
    for name, cells in ("Beasts", "A1:B2"), ("Gems", "C2:D3"), ("Trees", "A3:B4"):
        sheet.add_table(Table(displayName=name, ref=cells))
    assert rows(sheet) == "Beast: Dog, Cry: Bark / Gem: Ruby, Hue: Red / Tree: Oak, Leaf: Lobed"


def test_rows_added_below_a_declared_table_have_its_names(rows):
    sheet = sheet_of("Zoo/Beast,Cry/Dog,Bark/Cat,Meow//Gem,Hue/Ruby,Red")
    sheet.add_table(Table(displayName="Beasts", ref="A2:B3"))
    found = rows(sheet)
    assert "Beast: Dog, Cry: Bark / Beast: Cat, Cry: Meow" in found and "Ruby, Red" in found


def test_a_bold_first_row_is_a_header_whatever_is_below(rows):
    embolden((sheet := sheet_of("Task,Who/Book room,Ana/Send invoice,Bo"))[1])
    assert rows(sheet) == "Task: Book room, Who: Ana / Task: Send invoice, Who: Bo"


@pytest.mark.parametrize(("gap", "value"), [("", "3"), ("/", "Soon")])
def test_a_bold_row_is_a_record_where_another_record_was_bold(rows, gap, value):
    sheet = sheet_of(f"Task,Due/Phase one,{value}/Book,{value}/{gap}Phase two,Open/Print,{value}")
    for row in 1, 2, 4 + len(gap):
        embolden(sheet[row])
    assert rows(sheet).endswith(f"Task: Phase two, Due: Open / Task: Print, Due: {value}")


def test_a_bold_row_below_plain_records_starts_a_table(rows):
    embolden((sheet := sheet_of(f"{STAFF}/Gadget,Watts/Pot,14"))[3])
    assert rows(sheet) == f"{NAMED_STAFF} / Gadget: Pot, Watts: 14"


@pytest.mark.parametrize(
    "grid",
    [
        "Invoice,INV-17/Customer,Fernhill/Date,2024-03-01/Amount,12",
        "Ship:,Aurora/Flag:,Peru",
        "Total,60/Average,20",
    ],
)
def test_a_forms_first_field_may_be_bold(rows, grid):
    embolden((sheet := sheet_of(grid))[1])
    assert rows(sheet) == grid.replace(",", ", ").replace("/", " / ")


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ("Depot,Vans/Hull,4", "Depot: Hull, Vans: 4"),
        ("Bank,Fjord/Branch,Oslo", "Bank, Fjord / Branch, Oslo"),
    ],
    ids=["table", "form"],
)
def test_a_bold_row_after_a_bold_total(rows, grid, expected):
    gap = "/" * grid.startswith("Bank")
    sheet = sheet_of(f"{STAFF}/Total,50/{gap}{grid}")
    embolden(sheet[1] + sheet[3] + sheet[4 + len(gap)])
    assert rows(sheet) == f"{NAMED_STAFF} / Employee: Total, Salary: 50 / {expected}"


def test_a_bold_note_among_wider_records_names_nothing(rows):
    sheet = sheet_of("Name,Dept,Pay/Ana,HR,50//Note,In thousands/Cy,IT,70/Di,HR,80")
    embolden(sheet[1] + sheet[4])
    assert "Note:" not in (found := rows(sheet)) and "Note, In thousands" in found


def test_a_link_to_a_place_in_the_workbook_has_no_address(rows):
    (sheet := sheet_of(STAFF))["A2"].hyperlink = "#Sheet!A1"
    assert rows(sheet) == NAMED_STAFF


def test_a_bold_row_below_merged_names_continues_the_header(rows):
    sheet = sheet_of("Region,Quarter/,1,2/North,10,20")
    embolden(sheet[1] + sheet[2])
    for cells in "A1:A2", "B1:C1":
        sheet.merge_cells(cells)
    assert rows(sheet) == "Region: North, Quarter / 1: 10, Quarter / 2: 20"


def test_a_header_of_three_rows_as_pandas_writes_it(rows):
    grid = ",,sales,sales/,,sum,mean/region,item/North,Tea,4,2"
    expected = "region: North, item: Tea, sales / sum: 4, sales / mean: 2"
    assert rows(grid.replace("/", "\n").encode(), "a.csv") == expected
    (sheet := sheet_of(grid.replace("sales,sales", "sales,,cost"))).merge_cells("C1:D1")
    assert rows(sheet).startswith(expected)


def test_bold_labels_make_a_form(rows):
    sheet = sheet_of("Ship,Aurora/Tons,500/Crew,12")
    embolden(sheet["A"])
    assert rows(sheet) == "Ship, Aurora / Tons, 500 / Crew, 12"


def test_words_after_a_gap_may_be_another_table_even_below_a_bold_header(rows):
    embolden((sheet := sheet_of("Beast,Cry/Dog,Bark//Gem,Hue/Ruby,Red"))[1])
    assert rows(sheet) == "Beast: Dog, Cry: Bark / Gem, Hue / Ruby, Red"


def test_a_merged_value_is_in_each_column_but_a_label_in_none(rows):
    sheet = sheet_of("Name,Mon,Tue,Hours/Ana,Leave,,0/Night shift/Bo,In,In,8/Total,,,8")
    for cells in "B2:C2", "A3:D3", "A5:C5":
        sheet.merge_cells(cells)
    assert rows(sheet) == (
        "Name: Ana, Mon: Leave, Tue: Leave, Hours: 0 / Night shift"
        " / Name: Bo, Mon: In, Tue: In, Hours: 8 / Total, Hours: 8"
    )


def test_links_keep_their_addresses_or_are_named(tmp_path):
    sheet = sheet_of("Item,Page/Tea,shop/Gin/Fig")
    sheet["B2"].hyperlink = "https://example.com/tea"
    sheet["B3"] = '=HYPERLINK("https://example.com/?a=1&b=2", "the ""bar""")'
    sheet["B4"] = '=HYPERLINK("https://example.com/"&A4)'
    sheet.parent.save(tmp_path / "a.xlsx")
    hits, left_out = opened(tmp_path / "a.xlsx")
    assert [hit.text for hit in hits[:2]] == [
        "Item: Tea\nPage: shop (https://example.com/tea)",
        'Item: Gin\nPage: the "bar" (https://example.com/?a=1&b=2)',
    ]
    assert "addresses that its formulas put together" in left_out


def test_comments_are_read_with_their_rows_and_a_thread_only_once(rows):
    sheet = sheet_of(STAFF)
    sheet["B2"].comment = Comment("Bo:\nToo low", "Bo")
    sheet["D9"].comment = Comment("[Threaded comment] Why?", "tc={1}")
    thread = '<c><threadedComment ref="D9" personId="1"><text>Why?</text></threadedComment></c>'
    parts = unpacked(saved(sheet.parent))
    parts = linking(parts, "worksheets/sheet1.xml", "threadedComment", "t.xml", thread)
    parts = linking(parts, "workbook.xml", "person", "p.xml", '<l><p id="1" displayName="Cy"/></l>')
    expected = f'{NAMED_STAFF}, Comment on "50" by Bo: Too low / Comment by Cy: Why?'
    assert rows(packed(parts)) == expected


def test_text_boxes_margins_and_chart_sheets_are_read(rows):
    sheet = sheet_of(STAFF)
    sheet.oddHeader.left.text, sheet.oddHeader.right.text = "R&&D", "Page &P of &N"
    (chart := BarChart()).add_data(Reference(sheet, 2, 2))
    chart.title = "Pay"
    sheet.parent.create_chartsheet("Plot").add_chart(chart)
    box = "<d><anchor><sp><p><t>Ask</t><br/><t>Bo</t></p></sp></anchor></d>"
    parts = linking(unpacked(saved(sheet.parent)), "worksheets/sheet1.xml", "drawing", "d.xml", box)
    assert rows(packed(parts)) == f"{NAMED_STAFF} / Ask, Bo, , R&D / Chart: Pay"


def test_an_opendocument_table_is_found_on_a_sheet_with_an_apostrophe(rows):
    cell = "<b:table-cell><t:p>{}</t:p></b:table-cell>"
    cells = f"<b:table-row>{cell * 2}</b:table-row>" * 2
    body = (
        f"""<b:table b:name="Ana's">{cells.format("Beast", "Cry", "Dog", "Bark")}</b:table>"""
        '<b:database-ranges><b:database-range b:name="Beasts"'
        """ b:target-range-address="'Ana''s'.A1:'Ana''s'.B2"/></b:database-ranges>"""
    )
    assert rows(opendocument("spreadsheet", body), "a.ods") == "Beast: Dog, Cry: Bark"


def test_an_opendocument_sheet_has_its_text_boxes(rows):
    box = "<d:frame><d:text-box><t:p>Ask Bo</t:p></d:text-box></d:frame>"
    table = f'<b:table b:name="a"><b:shapes>{box}</b:shapes></b:table>'
    assert rows(opendocument("spreadsheet", table), "a.ods") == "Ask Bo"


@pytest.mark.parametrize(
    ("kind", "xml", "words"),
    [
        ("oleObject", "", "files that are embedded"),
        ("vmlDrawing", '<xml><ClientData ObjectType="Drop"/></xml>', "form controls"),
        ("chartEx", "", "charts of newer kinds"),
    ],
)
def test_what_is_not_read_on_a_sheet_is_named(tmp_path, kind, xml, words):
    parts = unpacked(saved(sheet_of(STAFF).parent))
    parts = linking(parts, "worksheets/sheet1.xml", kind, "part", xml)
    (tmp_path / "a.xlsx").write_bytes(packed(parts))
    assert words in opened(tmp_path / "a.xlsx")[1]


@pytest.mark.parametrize("name", ["book.xlsx", "book.ods"])
def test_a_workbook_that_libreoffice_saved(name):
    hits, left_out = opened(SAMPLES / name)
    assert not left_out
    assert [(hit.metadata.get("row"), hit.text) for hit in hits] == [
        (2, "Supplier\nNorthwind Ltd"),
        (3, "Customer\nFernhill GmbH"),
        (6, "Item: Kettle (https://example.com/kettle)\nNet: 14\nGross: 17"),
        (7, "Item: Lamp (https://example.com/lamp)\nNet: on request\nGross: on request"),
        (6, "Beast: Dog\nCry: Bark"),
        (10, 'Employee: Ana\nHours: 8\nComment on "8": Half days'),
        (None, "Draft"),
    ]


@pytest.mark.parametrize("name", ["book.xls", "book.csv"])
def test_the_same_workbook_without_its_formatting(name):
    text = "\n\n".join(hit.text for hit in opened(SAMPLES / name)[0])
    assert text.startswith("Supplier\nNorthwind Ltd\n\nCustomer\nFernhill GmbH\n\nItem: Kettle\n")
    assert text.endswith("Beast\nCry\n\nDog\nBark\n\nEmployee: Ana\nHours: 8")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xlsx_01.xlsx", "col-1: 1\ncol-2: 2\ncol-3: 3"),
        ("xlsx_01.xlsx", "first (f): 8\nheader (f) / second: 9\nheader (f) / third: 9"),
        ("testEXCEL_hyperlinks.xlsx", "http_tika_link (http://tika.apache.org/)"),
        ("testEXCEL_textbox.xlsx", "this is some autoshape text"),
        ("group-shapes-nested.pptx", "\n\n".join("ABCDEFGHIJ")),
    ],
)
def test_other_projects_samples_are_read_rightly(pytestconfig, name, text):
    file = pytestconfig.rootpath.parent / "shared/data/misread" / name
    if not file.is_file():
        pytest.skip("the sample documents are not beside the project")
    hits, _ = opened(file)
    assert any(text == hit.text or text in hit.text.split("\n") for hit in hits)


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("review,sentiment\nGreat film,positive\nToo long,negative", "review: Too long"),
        ("Film,Director,Studio,Lead\nA,Bo,Fox,Di\nUp,Cy,Sun,Ed\nIt,Al,Sky,Jo", "Film: It"),
    ],
)
def test_a_short_table_of_words_that_is_unlike_a_form_has_its_names(read, content, last):
    assert read("a.csv", content, last.split()[-1])[0].text.startswith(f"{last}\n")
