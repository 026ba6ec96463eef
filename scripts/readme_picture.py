"""Make the pictures in docs/images from a scripted run, whose delays and prices are made up.

python scripts/readme_picture.py      # needs Chromium on PATH
"""

import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from brain._views.markup import page
from brain.patterns import (
    Agent,
    Critique,
    Index,
    Parallel,
    PatternChain,
    RAGAgent,
    ReActAgent,
    ToolCall,
)
from brain.testing import ScriptedModel

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
DRAFT = "Your kettle is under warranty, so we will replace it."
ANSWER = (
    "Your kettle was delivered on 3 March, so its two-year warranty covers the leak. "
    "A new one is in stock and ships tomorrow. There is no need to send the old one back."
)


def scripted(*replies, seconds, usd):
    left = list(replies)

    def reply(messages):
        time.sleep(seconds)
        return left.pop(0)

    return ScriptedModel(reply, usd=usd)


def find_order(number: int) -> dict:
    """Look an order up."""
    time.sleep(0.2)
    return {"item": "kettle", "delivered": "3 March"}


def check_stock(item: str) -> str:
    """Say whether an item can be sent."""
    time.sleep(0.35)
    return "14 left, ships tomorrow"


def support():
    handbook = Index()
    handbook.add("A kettle has a two-year warranty, which covers a leak.", id="warranty.md")
    handbook.add("A faulty kettle need not be sent back.", id="returns.md")
    for topic in ("delivery", "invoices", "gift cards", "accounts"):
        handbook.add(f"All about {topic}.", id=f"{topic}.md")
    clerk = scripted(
        ToolCall("find_order", {"number": 4127}),
        ToolCall("check_stock", {"item": "kettle"}),
        "Delivered on 3 March. A new one can ship tomorrow.",
        seconds=0.45,
        usd=0.0004,
    )
    reader = scripted("Leaks are covered for two years [1].", seconds=1.1, usd=0.0007)
    writer = scripted(DRAFT, ANSWER, seconds=0.7, usd=0.0011)
    editor = scripted("Say when the new one ships.", "APPROVED", seconds=0.4, usd=0.0003)
    research = [
        ReActAgent([find_order, check_stock], name="orders", model=clerk),
        RAGAgent(handbook, name="policy", model=reader),
    ]
    reply = Critique(Agent(name="writer", model=writer), Agent(name="editor", model=editor))
    return PatternChain([Parallel(research, name="research"), reply], name="support")


def main():
    chromium = shutil.which("chromium") or sys.exit("Put Chromium on PATH, as `chromium`.")
    pattern = support()
    result = pattern.run("The kettle from order 4127 leaks.").raise_for_error()
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 960, "height": 100}, device_scale_factor=2
        )
        tab.set_content(page("", pattern._repr_html_()))
        tab.locator(".bp-flow").screenshot(path=IMAGES / "diagram.png")
        tab.set_content(page("", result._repr_html_()))
        for name in ("research", "orders", "policy", "Index", "Critique"):
            tab.locator(f"summary > .bp-name:text-is('{name}')").click()
        tab.mouse.move(0, 0)
        for theme in ("light", "dark"):
            tab.emulate_media(color_scheme=theme)
            tab.screenshot(path=IMAGES / f"result-{theme}.png", full_page=True)


if __name__ == "__main__":
    main()
