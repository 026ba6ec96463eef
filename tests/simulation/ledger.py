"""What really happened, as the tools and models of a simulation wrote it down.

It is a file, so it outlasts a killed process. It owes nothing to the library's record.
"""

import re
import threading
from typing import NamedTuple

from brain.patterns import current_run

_WORD = re.compile(r"\bn\d+=[\w.#]*\w")
_OLD_DRAFT = re.compile(r"Your last draft:|An earlier attempt:")
_LOCK = threading.Lock()


def words(*texts):
    """The words like `n3=done` in these texts, each once. Every answer of a tree is made of them.

    Each step adds its word to those of its task, so an answer lists the work that it rests on.
    """
    found = (_WORD.findall(_OLD_DRAFT.split(text)[0]) for text in texts)
    return " ".join(dict.fromkeys(word for each in found for word in each))


def receipts_in(text):
    """A receipt is the word for one effect: `n3=#2` is the second that the node n3 has had."""
    return [word for word in words(text).split() if "#" in word]


class Line(NamedTuple):
    what: str
    name: str
    run: str
    receipt: str = ""
    key: str = ""


class Ledger:
    """Its lines say that a tool `ran`, an effect was `made` or `undone`, a model was `asked`, its
    reply was `recorded` or `cached`, or a person `approved` a call.
    """

    def __init__(self, path):
        self._path = path
        path.write_text("")

    def write(self, *fields):
        with self._path.open("a") as file:
            file.write("\t".join(fields) + "\n")

    def lines(self, *kinds):
        every = (Line(*text.split("\t")) for text in self._path.read_text().splitlines())
        return [line for line in every if not kinds or line.what in kinds]

    def make(self, name, key=""):
        """Have an effect, and give its receipt. A key that is known gives the earlier one."""
        with _LOCK:
            made = [line for line in self.lines("made") if line.name == name]
            if known := [line.receipt for line in made if key and line.key == key]:
                return known[0]
            self.write("made", name, current_run().id, receipt := f"{name}=#{len(made) + 1}", key)
            return receipt

    def undo(self, name, receipt):
        self.write("undone", name, current_run().id, receipt)
        return f"{receipt} is undone"

    def standing(self):
        """The lines of the effects that were made and not undone."""
        undone = {line.receipt for line in self.lines("undone")}
        return [line for line in self.lines("made") if line.receipt not in undone]
