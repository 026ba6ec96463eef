"""Damaged office files, e-books and PDFs. Each is indexed or listed as unreadable, and soon."""

import copy
import io
import sys

import atheris
from harness import ROOT, fuzz, indexed, spliced

with atheris.instrument_imports(include=["brain.retrieval._readers"]):
    import brain.retrieval._readers.office  # noqa: F401

import openpyxl
from lxml import etree
from matplotlib.figure import Figure

sys.path.append(str(ROOT))
from tests.retrieval.test_office import deck, opendocument, packed, run, saved, unpacked, word

ODD = ["", "0", "-1", "1.5", "x", "1000000", "4294967295", "9" * 30, "nan", "XFD1048576", "../a"]


def letter():
    document = word(run("2", '<w:vertAlign w:val="superscript"/>'))
    document.add_comment(document.paragraphs[0].runs[0], "Hot?", "Ana")
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_table(2, 2).cell(0, 0).merge(document.tables[0].cell(1, 1)).text = "Tea"
    kept = [document.add_paragraph("Gin", name).style for name in ("Heading 1", "List Number")]
    document.styles.element[:] = [style.element for style in kept]  # the rest take long to read
    return saved(document)


def book():
    sheet = openpyxl.Workbook().active
    for row in [], ["Tea", 3, "=B2"], ["Gin", 5.5, True]:
        sheet.append(row)
    sheet.merge_cells("A3:B4")
    sheet.row_dimensions[2].hidden = True
    return saved(sheet.parent)


def pdf():
    (figure := Figure()).text(0, 0, "Tea")
    figure.savefig(file := io.BytesIO(), format="pdf")
    return file.getvalue()


TEXT = '<t:p>Tea<t:s t:c="2"/><o:annotation><t:p>Why?</t:p></o:annotation></t:p>'
SPANS = 'b:number-columns-repeated="2" b:number-rows-spanned="1"'
CELL = f"<b:table-cell {SPANS}>{TEXT}</b:table-cell>"
ROWS = f'<b:table-row b:number-rows-repeated="2"/><b:table-row>{CELL}</b:table-row>'
TABLE = f'<b:table b:name="a">{ROWS}</b:table>'
SLIDE = f"<d:page><d:frame><d:text-box>{TEXT}</d:text-box></d:frame></d:page>"
EPUB = {
    "mimetype": b"application/epub+zip",
    "META-INF/container.xml": b'<container><rootfile full-path="a.opf"/></container>',
    "a.opf": b'<package><manifest><item id="a" href="a.html" media-type="application/xhtml+xml"/>'
    b'</manifest><spine><itemref idref="a"/></spine></package>',
    "a.html": b'<html><body><ol start="2"><li>Tea<sup>2</sup></li></ol></body></html>',
}
FILES = {
    "docx": unpacked(letter()),
    "pptx": {k: v for k, v in unpacked(saved(deck())).items() if "slideLayout" not in k},
    "xlsx": unpacked(book()),
    "odt": unpacked(opendocument("text", f'<t:h t:outline-level="1">A</t:h>{TEXT}{TABLE}')),
    "ods": unpacked(opendocument("spreadsheet", TABLE)),
    "odp": unpacked(opendocument("presentation", SLIDE)),
    "epub": EPUB,
    "rtf": rb"{\rtf1\ansi Tea m{\super 2}\par\trowd\cellx9 \u233?\cell\row}",
    "pdf": pdf(),
}


def changed(xml, source):
    """With an element dropped, copied into another, or given an odd value."""
    root = etree.fromstring(xml)
    element, other = (source.PickValueInList(list(root.iter("*"))) for _ in range(2))
    how = source.ConsumeIntInRange(0, 3)
    if how == 0 and element is not root:
        element.getparent().remove(element)
    elif how == 1:
        other.append(copy.deepcopy(element))
    elif element.attrib:
        element.set(source.PickValueInList(element.keys()), source.PickValueInList(ODD))
    else:
        element.text = source.PickValueInList(ODD)
    return etree.tostring(root)


def target(data):
    source = atheris.FuzzedDataProvider(data)
    suffix, content = source.PickValueInList(list(FILES.items()))
    if isinstance(content, dict):
        name = source.PickValueInList([name for name in content if content[name][:1] == b"<"])
        content = packed({**content, name: changed(content[name], source)})
    if suffix in ("rtf", "pdf") or source.ConsumeIntInRange(0, 9) == 9:
        content = spliced(content, source)
    indexed(f"a.{suffix}", content)


if __name__ == "__main__":
    for suffix, sound in FILES.items():
        reason = indexed(f"a.{suffix}", packed(sound) if isinstance(sound, dict) else sound)
        assert not reason, f"the sound {suffix} is refused: {reason}"
    fuzz(target, [bytes(range(start, start + 16)) for start in range(100)])
