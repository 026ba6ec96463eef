"""Prompt templates that leave the text put into them alone."""

from __future__ import annotations

import re
from collections.abc import Mapping

from brain.errors import ConfigError, WrongTypeError

_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}")


class Filled(str):
    """A filled template. A resume compares its `fields`, so that the wording may be edited."""

    fields: dict[str, str]
    template: str


class Prompt:
    """A template with `{name}` fields, checked when it is made.

    Braces around anything but a name, as in a JSON example, need no escaping. A child that was
    given a filled prompt as its task is still recognised on resume after the template is edited.

    >>> Prompt('Reply as {"text": ...} to: {task}', "task").fill(task="{task} 100%s")
    'Reply as {"text": ...} to: {task} 100%s'
    """

    def __init__(self, template: str | Prompt, *fields: str) -> None:
        template = template.template if isinstance(template, Prompt) else template
        if not isinstance(template, str):
            raise WrongTypeError(f"A prompt must be text, got {type(template).__name__}.")
        if unknown := [name for name in _FIELD.findall(template) if name not in fields]:
            known = ", ".join(f"{{{name}}}" for name in fields)
            raise ConfigError(f"This prompt has no field {{{unknown[0]}}}. It may use: {known}.")
        self.template: str = template

    def fill(self, wording: Mapping[str, str] | None = None, /, **fields: str) -> str:
        """The template with its fields replaced, in one pass.

        Fields given in `wording` count as part of the template, so a resume lets them change.
        """
        values = {**wording, **fields} if wording else fields
        filled = Filled(_FIELD.sub(lambda match: values[match[1]], self.template))
        filled.fields, filled.template = fields, self.template
        return filled

    def _as_given(self) -> str:
        return self.template

    def __repr__(self) -> str:
        return f"Prompt({self.template!r})"
