from email.message import EmailMessage

import pytest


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


def test_what_is_not_mail_is_refused(refusal):
    assert "no mail headers" in refusal("a.eml", b"Just words.")


@pytest.mark.parametrize("parameter", ["charset=utf\0-8", "charset*=utf\0-8''utf-8"])
def test_a_null_in_the_name_of_a_charset_is_passed_over(read, parameter):
    assert read("a.eml", f"Content-Type: text/plain; {parameter}\n\nTea", "tea")[0].text == "Tea"
