import base64
import quopri
from email.message import EmailMessage
from pathlib import Path
from urllib.parse import quote

import pytest

MISREAD = Path(__file__).resolve().parents[3] / "shared/data/misread"
PICTURE = b"Content-Type: image/png; name=bill.png\nContent-ID: <1>\n\n"


@pytest.fixture
def whole(index, tmp_path):
    """Gives all the text of a mail, and what the report says was left out."""

    def whole(data, name="a.eml"):
        (tmp_path / name).write_bytes(data)
        report = index.add_files(tmp_path / name)
        assert report.unreadable == {}
        text = "\n\n".join(hit.text for hit in index.passages(tmp_path / name))
        return text, "".join(report.partial.values())

    return whole


def multipart(kind, *parts, boundary=b"b"):
    head = b"Content-Type: multipart/%s; boundary=%s\n" % (kind, boundary)
    return head + b"".join(b"\n--%s\n%s" % (boundary, x) for x in parts) + b"\n--%s--" % boundary


def mail(subject="Crème order", text="Send the thé today.", **options):
    message = EmailMessage()
    message["Subject"], message["From"] = subject, "Zoë <zoe@example.com>"
    message.set_content(text, **options)
    return message


@pytest.mark.parametrize("charset", ["utf-8", "iso-8859-1"])
@pytest.mark.parametrize("cte", ["base64", "quoted-printable", "8bit"])
def test_a_message_gives_its_subject_and_text(read, cte, charset):
    (hit,) = read("a.eml", bytes(mail(cte=cte, charset=charset)), "send")
    assert hit.text == "Subject: Crème order\nFrom: Zoë <zoe@example.com>\n\nSend the thé today."
    assert hit.metadata == {"title": "Crème order"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_message_that_names_no_encoding_is_read(read, encoding):
    text = "Subject: La crème brûlée\r\nDate: some day\r\n\r\nMüller’s crème brûlée costs €5."
    assert read("a.eml", text.encode(encoding), "costs")[0].text == text.replace("\r", "")


def test_of_two_forms_the_fuller_is_read(read):
    message = mail(text="View this in a browser.")
    message.add_alternative("<p>Send <b>tea</b></p>", subtype="html")
    assert read("a.eml", bytes(message), "tea")[0].text.endswith(">\n\nSend tea")


def test_a_forwarded_message_is_read_and_an_attachment_is_named(index, tmp_path):
    message = mail()
    message.add_attachment(mail("Earlier", "Bring gin."))
    message.add_attachment(b"%PDF", "application", "pdf", filename="bill.pdf")
    (tmp_path / "a.eml").write_bytes(bytes(message))
    (left_out,) = index.add_files(tmp_path).partial.values()
    assert "'bill.pdf' is not read" in left_out
    assert index.search("gin")[0].text.endswith("Bring gin.\n\nAttachment: bill.pdf")


def test_a_mailbox_numbers_its_messages(read):
    messages = mail(), mail("Gin", "Hello.\n>From now on, gin.")
    box = b"".join(b"From zoe Mon Jan  1 10:00:00 2024\n" + bytes(each) for each in messages)
    (hit,) = read("a.mbox", box, "gin")
    assert hit.metadata == {"message": 2, "heading": "Gin"}
    assert hit.text.endswith("Hello.\nFrom now on, gin.")


@pytest.mark.parametrize("name", ["a.eml", "a.mbox"])
def test_what_is_not_mail_is_refused(refusal, name):
    assert "no mail headers" in refusal(name, b"Just words.")


@pytest.mark.parametrize("parameter", ["charset=utf\0-8", "charset*=utf\0-8''utf-8"])
def test_a_null_in_the_name_of_a_charset_is_passed_over(read, parameter):
    assert read("a.eml", f"Content-Type: text/plain; {parameter}\n\nTea", "tea")[0].text == "Tea"


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("gb2312", "gbk", "朱镕基"),
        ("GBK", "gb18030", "𠮷祥"),
        ("x-gbk", "gbk", "学习"),
        ("iso-8859-1", "cp1252", "“€5”"),
        ("us-ascii", "cp1252", "Müller’s crème brûlée"),
        ("us-ascii", "utf-8", "Zoë"),
        ("utf-8", "cp1252", "Müller’s crème brûlée"),
        ("unknown-8bit", "utf-8", "Zoë"),
        ("iso-8859-9", "cp1254", "“ğ”"),
        ("ks_c_5601-1987", "cp949", "똠방각하"),
        ("euc-kr", "cp949", "똠방각하"),
        ("shift_jis", "cp932", "髙橋①"),
        ("iso-2022-jp", "iso2022_jp_ext", "会議ﾒﾓ"),
        ("big5", "cp950", "恒裏"),
        ("big5", "big5hkscs", "我嘅"),
        ("tis-620", "cp874", "“ไทย”"),
        ("windows-874", "cp874", "ไทย"),
        ("iso-8859-8-i", "iso8859-8", "שלום"),
        ("cp950", "cp950", "會議€"),
        ("big5", "big5", "會議あい"),
        ("shift_jis_2004", "shift_jis_2004", "𠮟る"),
        ("iso-2022-jp-2", "iso2022_jp_2", "안녕"),
        ("utf-8", "gbk", "你好，请查收附件中的发票。"),
        ("utf-8", "cp932", "会議は明日の午後三時からです。"),
        ("utf-8", "big5", "請查收附件中的發票。會議改到明天下午三點。"),
        ("gb2312", "utf-8", "don’t"),
        ("iso-2022-jp", "utf-8", "会議"),
        ("iso-2022-jp", "cp932", "会議は明日の午後三時からです。"),
        ("iso-8859-1", "utf-8", "Grüße"),
        ("windows-1251", "utf-8", "Счёт за январь"),
    ],
)
def test_a_label_is_read_as_mail_programs_mean_it(whole, label, encoding, text):
    data = text.encode(encoding)
    word = f"=?{label}?B?{base64.b64encode(data).decode()}?="
    message = f"Subject: Re: {word} ok\n".encode() + multipart(
        b"mixed",
        f"Content-Type: text/plain; charset={label}\n\n".encode() + data,
        f'Content-Type: image/png; name="{word}"\n\n'.encode(),
        f"Content-Disposition: attachment; filename*={label}''{quote(data)}.txt\n\n".encode(),
    )
    expected = f"Subject: Re: {text} ok\n\n{text}\n\nAttachment: {text}\n\nAttachment: {text}.txt"
    assert whole(message)[0] == expected


@pytest.mark.parametrize(
    "subject",
    [
        "朱镕基".encode("gbk"),
        "朱镕基".encode(),
        b"=?gb2312?Q?=D6=EC=E9?=\n =?GB2312?Q?F?= =?utf-8?B?5Z+6?=",
        b"=?utf-8*zh?B?5pyx6ZWV5Z+6?=",
    ],
)
def test_a_subject_may_be_raw_or_cut_within_a_character(whole, subject):
    message = b"Subject: %s\nContent-Type: text/plain; charset=gb2312\n\n" % subject
    assert whole(message) == ("Subject: 朱镕基", "")


def test_bytes_that_do_not_fit_the_label_are_named(whole):
    text, left_out = whole(b"Content-Type: text/plain; charset=utf-8\n\nZo\xc3\xab \xff")
    assert text == "Zoë \ufffd"
    assert "not in the encoding" in left_out


def test_one_damaged_byte_does_not_overrule_the_label(whole):
    data = b"Content-Type: text/plain; charset=gb2312\n\n" + "会议改到明天".encode("gbk")[:-1]
    assert whole(data)[0] == "会议改到明\ufffd"


@pytest.mark.parametrize(
    ("subject", "encoding", "label"),
    [
        ("Счёт за январь и акт сверки", "cp1251", b"iso-8859-1"),
        ("会議は明日の午後三時からです", "cp932", b"iso-2022-jp"),
        ("Café", "cp1252", b"iso-8859-1"),
    ],
)
def test_a_raw_subject_need_not_be_in_the_bodys_encoding(whole, subject, encoding, label):
    head = b"Subject: %s\nContent-Type: text/plain; charset=%s\n\n"
    assert whole(head % (subject.encode(encoding), label))[0] == f"Subject: {subject}"


@pytest.mark.parametrize(
    "header",
    [
        b"Subject: =?utf-8?B?AAEC//4A?=",
        b"Subject: \x01\x02\xff\xfe\x03",
        b"Content-Type: text/plain; name*0=a; name*=utf-8''b",
    ],
)
def test_an_odd_header_does_not_lose_the_text(whole, header):
    assert whole(header + b"\n\nTea")[0].endswith("Tea")


def test_a_first_message_that_cannot_be_read_does_not_lose_a_mailbox(whole):
    messages = b"Content-Type: %s\n\n" % (b"x" * 6000), b"Subject: Gin\n"
    box = b"".join(b"From zoe Mon Jan  1 10:00:00 2024\n" + each for each in messages)
    text, left_out = whole(box, "a.mbox")
    assert text == "Subject: Gin" and left_out.startswith("message 1 is not read")


@pytest.mark.parametrize("written", [b'"b" (x)', b"b (x)", b'"b" charset="utf-8"', b"b type=x"])
def test_a_boundary_needs_no_semicolon_after_it(whole, written):
    assert whole(multipart(b"mixed", b"\nTea").replace(b"=b", b"=" + written)) == ("Tea", "")


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (b"rfc822\n\n>From a Mon Jan 1 10:00:00 2024\nSubject: In\n\nGin", "Subject: In\n\nGin"),
        (b"rfc822\n\nno headers", "no headers"),
        (b"rfc822\nContent-Transfer-Encoding: base64\n\nTo: a\n\nGin", "To: a\n\nGin"),
        (b"rfc822\nContent-Transfer-Encoding: quoted-printable\n\nTo: a\n\nx=25", "To: a\n\nx=25"),
        (b"partial; id=a; number=1\n\nSubject: In\n\nGin", "Subject: In\n\nGin"),
    ],
)
def test_a_faulty_forwarded_message_is_read(whole, part, text):
    assert whole(multipart(b"mixed", b"Content-Type: message/" + part)) == (text, "")


def test_a_logo_does_not_make_a_mail_partial(whole):
    assert whole(multipart(b"related", b"\nTea", PICTURE + b"x")) == ("Tea", "")


def test_only_flowed_lines_are_joined(whole):
    assert whole(b"Content-Type: text/plain; delsp=yes\n\n12 \n34")[0] == "12 \n34"


def test_a_boundary_needs_no_quotes(whole):
    assert whole(multipart(b"alternative", b"\nTea", boundary=b"--=_Next/Part")) == ("Tea", "")


@pytest.mark.parametrize("parameter", [b"", b"; boundary=other"])
def test_a_body_is_read_though_its_boundary_never_comes(whole, parameter):
    text, left_out = whole(b"Content-Type: multipart/mixed%s\n\nTea" % parameter)
    assert text == "Tea"
    assert "boundary is missing" in left_out


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        (b"base64", base64.encodebytes),
        (b"Quoted-Printable ", quopri.encodestring),
        (b"8bit", bytes),
    ],
)
def test_a_forwarded_message_is_read_in_any_transfer_encoding(whole, name, encode):
    head = b"Content-Type: message/rfc822\nContent-Transfer-Encoding: %s\n\n" % name
    message = multipart(b"mixed", b"\nSee below.", head + encode(bytes(mail(cte="8bit"))))
    expected = "Subject: Crème order\nFrom: Zoë <zoe@example.com>\n\nSend the thé today."
    assert whole(message) == (f"See below.\n\n{expected}", "")


@pytest.mark.parametrize("kind", [b"alternative", b"related"])
@pytest.mark.parametrize(
    ("part", "named"),
    [
        (b"Content-Type: text/calendar\n\nBEGIN:VCALENDAR", "'text/calendar'"),
        (PICTURE + b"x" * 60_000, "'bill.png'"),
        (b"Content-Type: application/pdf\nContent-ID: <1>\n\nx", "'application/pdf'"),
    ],
    ids=["calendar", "scan", "file"],
)
def test_a_part_that_is_not_read_is_named(whole, kind, part, named):
    text, left_out = whole(multipart(kind, b"\nTea", part))
    assert text == "Tea"
    assert named in left_out


def test_what_follows_the_last_part_is_named(whole):
    assert "closing boundary" in whole(multipart(b"mixed", b"\nTea") + b"\nGin")[1]


def test_an_empty_form_does_not_hide_the_other(whole):
    assert whole(multipart(b"alternative", b"\nTea", b"Content-Type: text/html\n\n")) == ("Tea", "")


def test_a_bounce_says_why(whole):
    status = b"Content-Type: message/delivery-status\n\nReporting-MTA: a\n\nStatus: 5.1.1"
    assert whole(multipart(b"report", status)) == ("Reporting-MTA: a\n\nStatus: 5.1.1", "")


def test_a_padded_soft_line_break_is_still_one(whole):
    head = b"Subject: Tea\nContent-Transfer-Encoding: quoted-printable\n\n"
    assert whole(head + b"sam= \r\novar")[0] == "Subject: Tea\n\nsamovar"


def test_flowed_lines_are_joined(whole):
    head = b"Content-Type: text/plain; format=flowed; DelSp=Yes\n\n"
    assert whole(head + b"Green  \ntea sam \novar\n-- \nZoe")[0] == "Green tea samovar\n-- \nZoe"


def test_one_bad_message_does_not_lose_a_mailbox(whole):
    messages = b"Subject: Tea\n\n", b"no headers\n\n", b"Subject: Gin\n"
    box = b"".join(b"From zoe Mon Jan  1 10:00:00 2024\n" + each for each in messages)
    text, left_out = whole(box, "a.mbox")
    assert text == "Subject: Tea\n\nSubject: Gin"
    assert left_out.startswith("message 2 is not read")


@pytest.mark.skipif(not MISREAD.is_dir(), reason="the sample mail is not in ../shared/data")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("raw_email_with_illegal_boundary.eml", "Hello\n\nThis is an outlook test"),
        ("testGroupWiseEml.eml", "test\n\nSubject: test2\n"),
    ],
)
def test_mail_as_outlook_and_groupwise_saved_it(whole, name, expected):
    assert expected in whole((MISREAD / name).read_bytes())[0]
