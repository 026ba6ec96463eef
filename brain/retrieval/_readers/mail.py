"""Reads mail: one message or a mailbox, with its headers and body but not its attachments."""

from __future__ import annotations

import codecs
import email
import email.policy
import re
from typing import Any

from brain._files.text import UnreadableError, decode
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.html import read_html
from brain.retrieval._readers.text import read_text

_HEADERS = ("Subject", "From", "To", "Cc", "Date")
_NEXT_MESSAGE = re.compile(rb"^From \S+ (?=.*\d\d:\d\d).*\n", re.MULTILINE)
_ESCAPED_FROM = re.compile(rb"^>(>*From )", re.MULTILINE)
# The time that `email` takes to parse a header grows with the square of its length.
_ENCODED_WORDS = re.compile(r"(?:=\?[^?]*+\?[bq]\?[^?]*+\?= ?){1,100}", re.IGNORECASE)
_LONGEST_MIME_HEADER = 5_000


def read_mail(data: bytes, outline: Outline) -> None:
    message = _parse(_without_bom(data))
    outline.title = _header(message, "Subject")
    _read_message(message, outline)


def read_mailbox(data: bytes, outline: Outline) -> None:
    messages = filter(bytes.strip, _NEXT_MESSAGE.split(b"\n".join(_without_bom(data).splitlines())))
    for number, each in enumerate(messages, 1):
        message = _parse(_ESCAPED_FROM.sub(rb"\1", each))
        outline.leave_headings()
        outline.place = {"message": number}
        outline.heading(0, _header(message, "Subject"))
        _read_message(message, outline)


def _without_bom(data: bytes) -> bytes:
    """The message as UTF-8, if an editor has saved it with a byte order mark."""
    marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return tidy(decode(data)).encode() if data.startswith(marks) else data


def _parse(data: bytes) -> Any:
    policy = email.policy.default.clone(header_factory=_mime_header)
    message = email.message_from_bytes(data.lstrip(), policy=policy)
    if not any(name in message for name in (*_HEADERS, "Content-Type")):
        raise UnreadableError("it has no mail headers, such as From or Subject")
    return message


def _mime_header(name: str, value: str) -> Any:
    """Parse a header for the `email` package, unless it is so long that this would hang."""
    if len(value) > _LONGEST_MIME_HEADER:
        raise UnreadableError(f"its {name} header has over {_LONGEST_MIME_HEADER:,} characters")
    return email.policy.default.header_factory(name, value.replace("\0", ""))


def _header(message: Any, name: str) -> str:
    """A header's decoded text. It is not parsed as an address or date, which may be faulty."""
    values = (value for key, value in message.raw_items() if key.lower() == name.lower())
    written = " ".join(", ".join(values).split())
    if not written.isascii():
        written = decode(written.encode("utf-8", "surrogateescape"))
    parse = email.policy.default.header_factory
    return tidy(_ENCODED_WORDS.sub(lambda words: str(parse("Subject", words[0])), written))


def _read_message(message: Any, outline: Outline) -> None:
    headers = ((name, _header(message, name)) for name in _HEADERS)
    outline.code("\n".join(f"{name}: {value}" for name, value in headers if value))
    _read_part(message, outline)


def _read_part(part: Any, outline: Outline) -> None:
    kind, name = part.get_content_type(), tidy(part.get_filename() or "")
    if kind == "multipart/alternative" and part.is_multipart():
        # The last is the fullest. The plain one is often only "view this in a browser".
        forms = part.get_payload()
        readable = [each for each in forms if each.get_body(("html", "plain")) is not None]
        _read_part((readable or forms)[-1], outline)
    elif part.is_multipart():
        for each in part.get_payload():
            (_read_message if kind == "message/rfc822" else _read_part)(each, outline)
    elif kind in ("text/plain", "text/html") and not (name or part.is_attachment()):
        (read_html if kind == "text/html" else read_text)(_body(part), outline)
    elif not (kind.endswith("-signature") or (kind.startswith("image/") and "Content-ID" in part)):
        outline.paragraph(name and f"Attachment: {name}")
        outline.leave_out(f"the attachment {name or kind!r} is not read; save it as a file")


def _body(part: Any) -> str:
    data = part.get_payload(decode=True)
    try:
        body = data.decode(part.get_content_charset("utf-8"))
    except (LookupError, UnicodeError):  # it is not in the encoding that it names
        body = decode(data)
    return tidy(body).replace("\xa0", " ").rstrip()
