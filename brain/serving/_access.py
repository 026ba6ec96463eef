"""Who may chat, and who may review."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.requests import Request

from brain._values import checks
from brain.errors import ConfigError
from brain.serving._http import Refusal


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Access:
    def __init__(self, token: str | None, reviewer_token: str | None, hosts: Iterable[str]) -> None:
        self._token = _checked("token", token)
        self._reviewer_token = _checked("reviewer_token", reviewer_token)
        if token is not None and token == reviewer_token:
            raise ConfigError(
                "token and reviewer_token are equal, so a client could approve its own request. "
                "Give two different ones."
            )
        listed = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = {_name(checks.text("A host", host)) for host in listed}

    def admit_client(self, request: Request) -> None:
        if self._token is None or self._hosts:
            self._check_host(request)
        if self._token is None:
            _check_origin(request)
            _check_loopback(request)
        else:
            _check_token(request, self._token, "token")

    def admit_reviewer(self, request: Request) -> None:
        self._check_host(request)
        _check_origin(request)
        if self._reviewer_token is None:  # or a chat client could approve its own request
            raise Refusal(403, "closed", "Reviewing is off. Give the server a reviewer_token.")
        _check_token(request, self._reviewer_token, "reviewer token")

    def _check_host(self, request: Request) -> None:
        """Another site can point its own name at this machine, but its pages then send that."""
        name = _name(request.headers.get("host", ""))
        if not (name in self._hosts or is_loopback(name)):
            message = "This Host is not served. Add it to hosts=, or to --allow-host."
            raise Refusal(403, "wrong_host", message)


def _checked(name: str, token: str | None) -> bytes | None:
    if token is not None and not re.fullmatch("[!-~]+", checks.text(name, token)):
        raise ConfigError(f"{name} must be ASCII with no spaces, and not empty.")
    return None if token is None else _digest(token)


def _digest(token: str) -> bytes:
    """Of one length, so that the time of a comparison does not tell the token's."""
    return hashlib.sha256(token.encode()).digest()


def _name(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower())


def _check_token(request: Request, wanted: bytes, name: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(_digest(given.strip()), wanted) or scheme.lower() != "bearer":
        refusal = Refusal(401, "invalid_api_key", f"Send the {name} as Authorization: Bearer.")
        refusal.headers = {"www-authenticate": "Bearer"}
        raise refusal


def _check_origin(request: Request) -> None:
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        raise Refusal(403, "wrong_origin", "A page of another origin cannot use this server.")


def _check_loopback(request: Request) -> None:
    if request.client is None or not is_loopback(request.client.host):
        raise Refusal(403, "not_loopback", "With no token, only this machine is served.")
