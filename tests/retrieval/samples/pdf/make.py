"""Run this to print the sample PDFs with LibreOffice and Chromium.

The tests read the committed files, so they need neither program.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import docx
import openpyxl
from openpyxl.styles import Alignment, Font

HEADER = ["Part", "Count", "Note", "Net price in euros"]
NOTES = ["", "Spare", "Comes in a box of twelve, with a leaflet on how to fit each of them"]
ROWS = [[f"Valve {n}", f"{n * 137:,}", NOTES[n % 3], f"{n * 2.5:.2f}"] for n in range(1, 61)]
SENTENCES = [f"Sentence {n} tells how the kettle is filled, heated and poured." for n in range(40)]
SCRIPTS = {
    "ar": "المكتبة مغلقة يوم الاثنين وتفتح في الساعة 9 صباحا حتى 2024",
    "he": "הספרייה סגורה ביום שני ופתוחה עד 18:30 (בשאר הימים) עבור iPhone 15 Pro עם 17% הנחה",
    "hi": "पुस्तकालय सोमवार को विद्यार्थियों के लिए बंद रहता है",
    "ta": "உலகின் பழமையான நூலகங்களில் ஒன்று",
    "th": "ห้องสมุดปิดวันจันทร์ และเปิดวันอื่น",
    "zh": "图书馆周一关门，其他日子开到晚上。",
    "ru": "Библиотека закрыта по понедельникам.",
    "en": "The office is efficient, and crème brûlée costs 𝑥 euros.",
}
VERTICAL = "東京の図書館は月曜日に休みます。ほかの日は夜まで開いています。" * 3


def vertical(path):
    document = docx.Document()
    document.add_paragraph(VERTICAL)
    direction = docx.oxml.OxmlElement("w:textDirection", {docx.oxml.ns.qn("w:val"): "tbRl"})
    document.sections[0]._sectPr.append(direction)
    document.save(path)


def word(path):
    """Two columns of prose, then a table whose header is printed on its first page alone."""
    document = docx.Document()
    document.add_paragraph(" ".join(SENTENCES[:25]))
    document.add_paragraph(" ".join(SENTENCES[25:]))
    document.add_section()
    count = docx.oxml.ns.qn("w:num")
    document.sections[0]._sectPr.find(docx.oxml.ns.qn("w:cols")).set(count, "2")
    document.sections[0].footer.paragraphs[0].text = "Stock list"
    table = document.add_table(0, len(HEADER))
    for values in (HEADER, *ROWS):
        row = table.add_row()
        row._tr.get_or_add_trPr().append(docx.oxml.OxmlElement("w:cantSplit"))
        for cell, value in zip(row.cells, values, strict=True):
            cell.text = value
    document.save(path)


def sheet(path):
    """Counts that all but touch the notes beside them, and wrapped cells."""
    book = openpyxl.Workbook()
    sheet = book.active
    for number, values in enumerate((HEADER, *ROWS), 1):
        sheet.row_dimensions[number].height = 28 if len(values[2]) > 20 else 14
        for column, value in enumerate(values, 1):
            cell = sheet.cell(number, column, value)
            cell.font = Font(name="Liberation Sans", size=10, bold=number == 1)
            side = "left" if column % 2 or number == 1 else "right"
            cell.alignment = Alignment(horizontal=side, wrap_text=True)
    for column, width in zip("ABCD", (10, 10, 36, 20), strict=True):
        sheet.column_dimensions[column].width = width
    sheet.page_margins.left = sheet.page_margins.right = 0.3
    book.save(path)


def page(path, *, table):
    sides = {"ar": "rtl", "he": "rtl"}
    lines = "".join(
        f"<p lang={k} dir={sides.get(k, 'ltr')}>{text}</p>" for k, text in SCRIPTS.items()
    )
    rows = "".join("<tr><td>" + "<td>".join(row) for row in ROWS)
    head = "<thead><tr><th>" + "<th>".join(HEADER) + "</thead>"
    rest = f"<table cellpadding=6 width=500>{head}{rows}</table>" if table else ""
    path.write_text(f"<meta charset=utf-8><style>tr {{break-inside: avoid}}</style>{lines}{rest}")


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        office = ["soffice", "--headless", f"-env:UserInstallation={folder.as_uri()}/settings"]
        office += ["--convert-to", "pdf", "--outdir", here]
        word(folder / "writer.docx")
        vertical(folder / "vertical.docx")
        sheet(folder / "calc.xlsx")
        page(folder / "scripts.html", table=False)
        page(folder / "browser.html", table=True)
        subprocess.run([*office, *folder.glob("*.*x")], check=True)
        subprocess.run(
            [*office, "--infilter=HTML (StarWriter)", folder / "scripts.html"], check=True
        )
        browser = ["chromium", "--headless", "--disable-background-networking"]
        browser += ["--disable-component-update", "--disable-sync", "--no-first-run"]
        browser += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        browser += [f"--user-data-dir={folder}/profile", "--disable-pdf-tagging"]
        browser += ["--no-pdf-header-footer", f"--print-to-pdf={here}/browser.pdf"]
        subprocess.run([*browser, folder / "browser.html"], check=True)
