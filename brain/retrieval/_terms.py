"""The terms under which a text is filed."""

import re

STOP = frozenset(
    """a about an and are as at be been but by can could did do does for from had has
have he her his how i if in into is it its many me much my of on or our s she should so t than that
the their them there these they this those to was we were what when where which who whom whose why
will with would you your""".split()
)


def terms(text: str) -> list[str]:
    found = []
    for dense, word in re.findall(r"([\u3040-\u9fff]+)|([^\W_\u3040-\u9fff]+)", text.casefold()):
        found += [word] if word else [dense[i : i + 2] for i in range(len(dense))]
    return found
