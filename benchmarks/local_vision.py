"""How many fields of a drawn invoice the embedded vision model reads rightly.

python benchmarks/local_vision.py --invoices 20

Each invoice is a clean page of 512 pixels a side with five labelled lines: a number, a customer and
three whole amounts. A field counts only if it is exactly right.
"""

import argparse
import random
from collections import Counter
from dataclasses import asdict, dataclass

from PIL import Image, ImageDraw, ImageFont

from brain.models import Local
from brain.patterns import Agent, Attachment

CUSTOMERS = ("Alder Bakery", "Mira Keller", "Northwind Tools", "Omar Haddad", "Lakeside Clinic")


@dataclass
class Invoice:
    number: int
    customer: str
    subtotal: int
    tax: int
    total: int


def made_up(seed):
    dice = random.Random(seed)
    subtotal, tax = dice.randrange(100, 900), dice.randrange(10, 90)
    return Invoice(
        dice.randrange(1000, 10000), dice.choice(CUSTOMERS), subtotal, tax, subtotal + tax
    )


def drawn(invoice, font_size):
    page = Image.new("RGB", (512, 512), "white")
    text = "\n".join(f"{field.title()}: {value}" for field, value in asdict(invoice).items())
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(page).text((40, 40), f"INVOICE\n\n{text}", "black", font, spacing=20)
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--invoices", type=int, default=20)
    parser.add_argument("--font-size", type=int, default=32, help="in pixels, on a page of 512")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    model = Local(given.model, temperature=0, max_tokens=120, threads=given.threads)
    reader, right = Agent(output=Invoice, model=model), Counter()
    for seed in range(given.invoices):
        truth = made_up(seed)
        result = reader.run(
            ["Read this invoice as JSON.", Attachment(drawn(truth, given.font_size))]
        )
        read = asdict(result.value) if result.ok else {}
        marks = {field: read.get(field) == value for field, value in asdict(truth).items()}
        right.update(marks | {"all five": all(marks.values())})
        print(f"{truth} was read as {result.value or result.error}", flush=True)
    print(f"{given.model}, right of {given.invoices}: {dict(right)}")
