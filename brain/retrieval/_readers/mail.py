"""Reads mail: one message or a mailbox, with its headers and body but not its attachments."""

from __future__ import annotations

import codecs
import email
import email.errors
import email.header
import email.message
import email.policy
import re
from typing import Any

from brain._files.text import UnreadableError, decode
from brain.retrieval._readers import Outline, ReadFailedError, tidy
from brain.retrieval._readers.html import read_html
from brain.retrieval._readers.text import read_text

_HEADERS = ("Subject", "From", "To", "Cc", "Date")
_NEXT_MESSAGE = re.compile(rb"^From \S+ (?=.*\d\d:\d\d).*\n", re.MULTILINE)
_ESCAPED_FROM = re.compile(rb"^>(>*From )", re.MULTILINE)
# The time that `email` takes to parse a header grows with the square of its length.
_ENCODED_WORDS = re.compile(r"(?:=\?[ ->@-~]*+\?[bBqQ]\?[ ->@-~]*+\?=(?: (?==\?))?){1,100}")
_LONGEST_MIME_HEADER = 5_000
_LARGEST_LOGO = 50_000  # characters of base64. A larger picture may be a scan or a screenshot
# A value that may be followed by a comment or another parameter, with no ";" between.
_VALUE = re.compile(r'(?i)"(?:\\.|[^"\\])*+"|(?:boundary|charset)=[^\s;"]++(?=\s+(?:\(|[\w-]+=))')
# How a message looks if it really is in the transfer encoding that its part names.
_TRANSFER_ENCODED = {
    "base64": re.compile(r"(?m)\s*+[\w+/=]++\s*$"),
    "quoted-printable": re.compile(r"(?is)(?!.*=(?![\da-f]{2}|\r?\n|$)).*=(?:3d|[c-f\r\n])"),
}
_FORWARDED = ("message/rfc822", "message/global", "message/news", "message/partial")
_TEXTS = ("text/plain", "text/html")
_REPORTS = ("text/rfc822-headers", "message/delivery-status", "message/disposition-notification")


def read_mail(data: bytes, outline: Outline) -> None:
    message = _parse(_without_bom(data))
    outline.title = _header(message, "Subject")
    _read_message(message, outline)


def read_mailbox(data: bytes, outline: Outline) -> None:
    messages = filter(bytes.strip, _NEXT_MESSAGE.split(b"\n".join(_without_bom(data).splitlines())))
    for number, each in enumerate(messages, 1):
        outline.leave_headings()
        outline.place = {"message": number}
        try:
            message = _parse(_ESCAPED_FROM.sub(rb"\1", each))
            outline.heading(0, _header(message, "Subject"))
            _read_message(message, outline)
        except (ReadFailedError, MemoryError):
            raise
        except Exception as error:  # the parser raises all kinds
            outline.leave_out(f"message {number} is not read: {error}")
    if outline.left_out and not outline.blocks():
        raise UnreadableError(outline.left_out[0])


def _without_bom(data: bytes) -> bytes:
    """The message as UTF-8, if an editor has saved it with a byte order mark."""
    marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return tidy(decode(data)).encode() if data.startswith(marks) else data


class _NoHeadersError(UnreadableError):
    """The bytes do not start as a mail does."""


class _AsWritten(email.policy.Compat32):
    """Gives headers undecoded, on one line. The newer policy loses parameters that lack quotes."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        if name.lower().startswith("content-") and len(value) > _LONGEST_MIME_HEADER:
            raise UnreadableError(f"its {name} header has over {_LONGEST_MIME_HEADER:,} characters")
        value = re.sub(r"[\r\n\0]", "", value).strip()
        return _VALUE.sub(r"\g<0>;", value) if name.lower() == "content-type" else value


class _Part(email.message.Message):
    """Keeps an enclosed message as bytes, since the parser would not undo its base64 first."""

    @property
    def kind(self) -> str:
        return super().get_content_type()

    def get_content_type(self) -> str:
        return "application/octet-stream" if self.kind.startswith("message/") else self.kind

    def get_param(self, param: str, failobj: Any = None, *args: Any, **options: Any) -> Any:
        try:
            return super().get_param(param, failobj, *args, **options)
        except (TypeError, ValueError):  # a parameter's pieces are wrongly numbered
            return failobj

    def set_payload(self, payload: Any, charset: Any = None) -> None:
        if self.get("Content-Transfer-Encoding", "").lower() == "quoted-printable":
            payload = re.sub(r"=[ \t]++(?=\r?\n)", "=", payload)  # a server may pad the lines
        super().set_payload(payload, charset)


def _parse(data: bytes) -> Any:
    message = email.message_from_bytes(data.lstrip(), _Part, policy=_AsWritten())
    if not any(name in message for name in (*_HEADERS, "Content-Type")):
        raise _NoHeadersError("it has no mail headers, such as From or Subject")
    return message


def _enclosed(part: Any) -> Any:
    """The message in a part. If it has no headers, all of it is the body."""
    form = _TRANSFER_ENCODED.get(part.get("Content-Transfer-Encoding", "").lower())
    if form and not form.match(part.get_payload()):
        del part["Content-Transfer-Encoding"]
    data = re.sub(rb"\A\s*>From .*", b"", part.get_payload(decode=True))
    part.set_payload("")  # or each level of forwarding would hold a copy
    try:
        return _parse(data)
    except _NoHeadersError:
        return _parse(b"Content-Type: text/plain\n\n" + data)


def _header(message: Any, name: str) -> str:
    """A header's decoded text. It is not parsed as an address or date, which may be faulty."""
    return _decoded(", ".join(message.get_all(name, ())), message)


def _decoded(written: str, message: Any) -> str:
    """Text from a header. Bytes that are not UTF-8 are taken to be in the body's encoding."""
    if not written.isascii():
        data = written.encode("utf-8", "surrogateescape")
        written = data.decode(errors="replace")
        if "\ufffd" in written:
            label = next(filter(None, message.get_charsets()), "")
            # Latin-1 is a default, and its languages do not have four accented letters in a row.
            is_other = label.endswith(("8859-1", "1252")) and re.search(rb"[\x80-\xff]{4}", data)
            written = _header_text(data, "" if is_other else label)
    return tidy(_ENCODED_WORDS.sub(_decoded_words, re.sub(r"[ \t]+", " ", written)))


def _decoded_words(words: re.Match[str]) -> str:
    try:
        pieces = email.header.decode_header(words[0])
    except email.errors.HeaderParseError:
        return words[0]
    return "".join(_header_text(data, label) for data, label in pieces)


def _header_text(data: bytes, label: str | None) -> str:
    try:
        return decode(data, (label or "ascii").partition("*")[0])  # a language may follow the "*"
    except UnreadableError:  # it looks binary
        return data.decode(errors="replace")


def _file_name(part: Any, message: Any) -> str:
    name = part.get_param("filename", header="Content-Disposition") or part.get_param("name", "")
    if isinstance(name, tuple):  # its encoding, its language, and its bytes as Latin-1
        return tidy(_header_text(name[2].encode("latin-1", "surrogateescape"), name[0]))
    return _decoded(name, message)


def _read_message(message: Any, outline: Outline) -> None:
    headers = ((name, _header(message, name)) for name in _HEADERS)
    outline.code("\n".join(f"{name}: {value}" for name, value in headers if value))
    _read_part(message, message, outline)


def _read_part(part: Any, message: Any, outline: Outline, *, is_repeat: bool = False) -> None:
    """Read a part, or name it. `is_repeat` says that another part has its text, in another form."""
    if part.is_multipart():
        parts, fullest = part.get_payload(), None
        if part.kind == "multipart/alternative":
            # The last is the fullest. The plain one is often only "view this in a browser".
            fullest = next((each for each in reversed(parts) if _has_text(each)), None)
        for each in parts:
            _read_part(each, message, outline, is_repeat=is_repeat or fullest not in (None, each))
        if (part.epilogue or "").strip():
            outline.leave_out("what follows its closing boundary is not read")
        return
    name = _file_name(part, message)
    try:
        if part.kind in _FORWARDED:
            _read_message(_enclosed(part), outline)
        elif _is_body(part):
            if not is_repeat:
                _read_body(part, outline)
        elif not (part.kind.endswith("-signature") or (is_repeat and part.kind.endswith("-html"))):
            _name_attachment(part, name, outline)
    except ReadFailedError:
        raise
    except UnreadableError as error:
        outline.leave_out(f"the part {name or part.kind!r} is not read: {error}")


def _name_attachment(part: Any, name: str, outline: Outline) -> None:
    if part.get_content_disposition() == "attachment" or "Content-ID" not in part:
        outline.paragraph(name and f"Attachment: {name}")
    elif part.kind.startswith("image/") and len(part.get_payload()) <= _LARGEST_LOGO:
        return
    outline.leave_out_attachment(name or part.kind)


def _is_body(part: Any) -> bool:
    is_text = part.kind in (*_TEXTS, *_REPORTS) or part.kind.startswith("multipart/")
    is_file = part.get_content_disposition() == "attachment" or _file_name(part, part)
    return is_text and not (is_file or part.is_multipart())


def _has_text(part: Any) -> bool:
    return any(_is_body(each) and each.get_payload(decode=True).strip() for each in part.walk())


def _read_body(part: Any, outline: Outline) -> None:
    text = decode(part.get_payload(decode=True), part.get_content_charset("ascii"))
    text = tidy(text).replace("\xa0", " ").rstrip()
    if "\ufffd" in text:
        outline.leave_out("some characters are not in the encoding that the mail names")
    if part.kind.startswith("multipart/") and text:
        outline.leave_out("its boundary is missing, so its parts are read as one plain text")
    if [str(part.get_param(name)).lower() for name in ("format", "delsp")] == ["flowed", "yes"]:
        # Lines were broken, even within words.
        text = re.sub(r"(?<!\n--) \n(?!\n)>*", "", text)
    (read_html if part.kind == "text/html" else read_text)(text, outline)
