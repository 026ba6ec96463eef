"""A chat over a folder that has a file of each format."""

import docx
import openpyxl
import pptx
import pytest

from brain.models import Local
from brain.patterns import Chat, Index, RAGAgent
from brain.testing import ScriptedModel
from tests.retrieval.test_mail import mail
from tests.retrieval.test_office import opendocument, packed
from tests.retrieval.test_readers import pdf

SLIDES = {
    "Neighbours": "The Orla bridge cost 9 million euros.",
    "History": "The Varn bridge was opened in 1974.",
    "Spending": "The Varn bridge cost 42 million euros.",
}
FIRST, FOLLOW_UP = "When was the Varn bridge opened?", "How much did it cost?"


def epub(text):
    return packed(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": "<container><rootfiles>"
            '<rootfile full-path="book.opf"/></rootfiles></container>',
            "book.opf": '<package><manifest><item id="a" href="a.xhtml" '
            'media-type="application/xhtml+xml"/></manifest>'
            '<spine><itemref idref="a"/></spine></package>',
            "a.xhtml": f"<html><body><p>{text}</p></body></html>",
        }
    )


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    deck, letter, book = pptx.Presentation(), docx.Document(), openpyxl.Workbook()
    for title, text in SLIDES.items():
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, text
    letter.add_paragraph("The tunnel cost 80 million euros.")
    for row in (["item", "litres"], ["paint", 300]):
        book.active.append(row)
    for name, document in {"works.pptx": deck, "letter.docx": letter, "bills.xlsx": book}.items():
        document.save(folder / name)
    row = "<b:table-row><b:table-cell><t:p>Gravel is in stock.</t:p></b:table-cell></b:table-row>"
    box = "<d:frame><d:text-box><t:p>The canal is closed in winter.</t:p></d:text-box></d:frame>"
    files = {
        "minutes.odt": opendocument("text", "<t:p>The library needs a new roof.</t:p>"),
        "stock.ods": opendocument("spreadsheet", f'<b:table b:name="Yard">{row}</b:table>'),
        "canal.odp": opendocument("presentation", f"<d:page>{box}</d:page>"),
        "memo.rtf": rb"{\rtf1\ansi The school has 200 pupils.\par}",
        "history.epub": epub("Barges once carried salt along the Varn."),
        "order.eml": bytes(mail("Lamps", "Please send forty lamps.")),
        "ferry.pdf": pdf("The ferry runs twice a day."),
        "parking.html": b"<p>Parking is free on Sundays.</p>",
        "notes.md": b"The harbour was dredged in 1902.",
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with Index() as index:
        report = index.add_files(folder)
        assert len(report.added) == 12 and all(map(index.passages, report.added)), report
        yield index


def scripted(messages):
    """Rewrites the follow-up, and otherwise quotes the best passage, which comes last."""
    if "Rewrite" in (prompt := messages[-1].text):
        return "How much did the Varn bridge cost?"
    return prompt.split("\n\nQuestion:")[0].splitlines()[-1] + " [1]"


@pytest.mark.parametrize("kind", ["scripted", pytest.param("local", marks=pytest.mark.local)])
def test_a_follow_up_is_answered_with_the_right_slide_cited(index, kind):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = Local(name, seed=1) if kind == "local" else ScriptedModel(scripted)
    chat = Chat(RAGAgent(index, model=model))
    for question, fact, slide in [(FIRST, "1974", 2), (FOLLOW_UP, "42 million", 3)]:
        result = chat.run(question, conversation="ada")
        [cited] = [result.metadata["sources"][n - 1] for n in result.metadata["cited"]]
        assert fact in result.answer
        assert cited["source"].endswith("works.pptx") and cited["metadata"]["slide"] == slide
    assert "works.pptx · slide 3" in result._repr_html_()
