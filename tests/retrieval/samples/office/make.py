"""Write the samples: `python tests/retrieval/samples/office/make.py`. It needs LibreOffice.

The content is made here, and LibreOffice saves it in each format, as a user of it would.
"""

import subprocess
import tempfile
from pathlib import Path

import docx
import openpyxl
import pptx
from openpyxl.comments import Comment
from openpyxl.styles import Font
from pptx.util import Cm

FORM = [("Supplier", "Northwind Ltd"), ("Customer", "Fernhill GmbH")]


def book():
    made = openpyxl.Workbook()
    sheet = made.active
    sheet.title = "Order"
    items = [
        ("Item", "Net", "Gross", None, "Beast", "Cry"),
        ("Kettle", 14, 17, None, "Dog", "Bark"),
    ]
    for row in (), *FORM, (), *items, ("Lamp", "on request"), (), ("Employee", "Hours"), ("Ana", 8):
        sheet.append(row)
    sheet["E5"].font = sheet["F5"].font = Font(bold=True)
    sheet.merge_cells("B7:C7")
    sheet["A6"].hyperlink = "https://example.com/kettle"
    sheet["A7"] = '=HYPERLINK("https://example.com/lamp","Lamp")'
    sheet["B10"].comment = Comment("Half days", "")
    sheet.oddFooter.center.text = "Draft, page &P of &N"
    return made


def deck():
    made = pptx.Presentation()
    slide = made.slides.add_slide(made.slide_layouts[5])
    slide.shapes.title.text = "Kettles"
    group = slide.shapes.add_group_shape()
    for text, left, top, height in [
        ("It is loud", 13, 7, 8),
        ("Against", 13, 5, 2),
        ("It is fast", 1, 7, 8),
        ("For", 1, 5, 2),
    ]:
        shapes = group.shapes if top == 5 else slide.shapes
        shapes.add_shape(1, Cm(left), Cm(top), Cm(11), Cm(height)).text = text
    return made


def letter():
    made = docx.Document()
    made.sections[0].footer.paragraphs[0].text = "Draft"
    for rows in [*FORM, ("Terms", "Net")], [("Beast", "Cry"), ("Dog", "Bark"), ("Cat", "Meow")]:
        table = made.add_table(3, 2)
        for at, text in enumerate(cell for row in rows for cell in row):
            run = table.cell(*divmod(at, 2)).paragraphs[0].add_run(text)
            run.bold = text in ("Beast", "Cry")
        made.add_paragraph()
    return made


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        office = ["soffice", "--headless", f"-env:UserInstallation={Path(folder).as_uri()}"]
        for make, suffixes in (book, "xlsx ods xls csv"), (deck, "pptx odp"), (letter, "docx odt"):
            made = make()
            about = made.properties if make is book else made.core_properties
            about.creator = about.author = about.last_modified_by = ""
            made.save(source := f"{folder}/{make.__name__}.{suffixes.split()[0]}")
            for suffix in suffixes.split():
                target = ["--convert-to", suffix, "--outdir", Path(__file__).parent]
                subprocess.run([*office, *target, source], check=True)
