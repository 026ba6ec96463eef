"""Tools from MCP servers, and the `Address` of one.

Only `connection` imports the SDK, which is an extra and slow to load.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from brain._values.secrets import masked
from brain.errors import ConfigError, WrongTypeError

Path = str | os.PathLike[str]
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL|URL|DSN", re.I)


class Address:
    """A command or a URL. Any part may hold a secret, so it shows only the program or the host."""

    def __init__(
        self,
        given: str | Sequence[Path],
        env: Mapping[str, str] | None,
        cwd: Path | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        self.env, self.headers = _texts("env", env), _headers(headers)
        self.cwd = None if cwd is None else os.fspath(cwd)
        self.url, self.command = "", list[str]()
        if isinstance(given, str):
            self.url, self._shown = given, _origin(given)
            if self.env or cwd is not None:
                raise ConfigError("env= and cwd= are for a command. A URL takes headers=.")
        else:
            self.command = _command(given)
            self._shown = os.path.basename(self.command[0])
            if self.headers:
                raise ConfigError("headers= is for a URL. A command takes env=.")

    def secrets(self) -> list[str]:
        """Header values, variables named like secrets, and the URL's password and query."""
        values = [*self.headers.values()]
        values += [value for name, value in self.env.items() if _SECRET_NAME.search(name)]
        return values + re.findall(r"(?<==)[^&#]+|(?<=:)[^:/@]+(?=@)", self.url)

    def without_secrets(self, text: str) -> str:
        """Mask the secrets in text from the server or the SDK, which may quote what was sent."""
        return masked(text.replace(self.url, self._shown) if self.url else text, self.secrets())

    def __repr__(self) -> str:
        return self._shown


def _origin(url: str) -> str:
    found = re.fullmatch(r"(https?://)(?:[^/?#\s]*@)?([^/?#@\s]+)(?:[/?#]\S*)?", url, re.I)
    if found is None:
        raise ConfigError(
            "MCP takes a URL that starts with http:// or https://, or a command as a list, "
            'such as ["python", "server.py"].'
        )
    return found[1] + found[2]


def _command(given: Sequence[Path]) -> list[str]:
    if not isinstance(given, Sequence) or not all(isinstance(a, str | os.PathLike) for a in given):
        raise WrongTypeError(
            'MCP takes a URL, or a command as a list of texts, such as ["python", "server.py"].'
        )
    if not given or not given[0]:
        raise ConfigError('The command is empty. Give one such as ["python", "server.py"].')
    return [os.fspath(part) for part in given]


def _texts(what: str, given: Mapping[str, str] | None) -> dict[str, str]:
    if given is not None and not isinstance(given, Mapping):
        raise WrongTypeError(f"{what} must be a dict, got {type(given).__name__}.")
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise WrongTypeError(f"{what}[{name!r}] must be text, got {type(value).__name__}.")
    return dict(given or {})


def _headers(given: Mapping[str, str] | None) -> dict[str, str]:
    headers = {name: value.strip() for name, value in _texts("headers", given).items()}
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.A):
            raise ConfigError('A header\'s name must be one word, such as "Authorization".')
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"The header {name!r} must be one line of ASCII text.")
    return headers
