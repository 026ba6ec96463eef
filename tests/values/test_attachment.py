import io
import pickle

import pytest
from PIL import Image

from brain.errors import ConfigError
from brain.patterns import Agent, Attachment, Message
from brain.testing import ScriptedModel
from tests.pictures import MP3, PDF, image, wav

KINDS = {f"image/{kind.lower()}": image(kind) for kind in ("PNG", "JPEG", "GIF", "WEBP")}
KINDS |= {"application/pdf": PDF, "audio/wav": wav(), "audio/mpeg": MP3}


@pytest.mark.parametrize("kind", KINDS)
def test_the_type_is_read_from_the_content(kind, tmp_path):
    (path := tmp_path / "Schön.txt").write_bytes(KINDS[kind])
    made = Attachment(str(path))
    assert (made.media_type, made.data, made.name, made.url) == (kind, KINDS[kind], path.name, None)
    assert pickle.loads(pickle.dumps(made)) == made == Attachment(made.data, kind, path.name)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"audio/mpeg"}))
def test_a_file_that_was_cut_short_is_refused(kind):
    with pytest.raises(ConfigError, match="damaged"):
        Attachment(KINDS[kind][: len(KINDS[kind]) * 2 // 3])


def test_a_picture_in_memory_becomes_a_png():
    from matplotlib.figure import Figure

    for picture in (Image.new("CMYK", (4, 4)), Image.new("F", (4, 4)), Figure((1, 1))):
        assert Attachment(picture).media_type == "image/png"


def test_a_url_is_not_fetched():
    made = Attachment("http://127.0.0.1:1/a/cat.JPG?size=2")
    assert (made.data, made.media_type, made.name) == (None, "image/jpeg", "cat.JPG")
    assert Attachment("https://example.com/7", "application/pdf").url == "https://example.com/7"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "'missing.png' is no file"),
        (["."], "is no file"),
        ([b""], "is empty"),
        ([b"Dear Sir"], "is not a PNG, JPEG"),
        ([image("TIFF")], "Convert it"),
        ([b"\xff\xfeH\x00i\x00" * 20], "is not a PNG"),
        ([image(), "image/jpeg"], "is image/png, not image/jpeg"),
        ([PDF + bytes(50_000_000)], "over 50 MB"),
        (["https://example.com/7"], "does not say its type"),
        (["https://example.com/7", "video/mp4"], "is video/mp4"),
        (["data:image/png;base64,AAAA"], "Pass its bytes"),
        ([7], "made from a path"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_source_is_explained(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Attachment(*arguments)


def test_a_small_file_of_a_vast_picture_is_refused_unread():
    with pytest.raises(ConfigError, match="80,000,000 pixels"):
        Attachment(Image.new("1", (9000, 9000)))


def test_a_wrong_task_is_refused_before_any_call(tmp_path):
    agent = Agent(model=(model := ScriptedModel([])))
    for task in (["See", tmp_path / "gone.png"], ["See", image()], tmp_path, image(), []):
        with pytest.raises(ConfigError, match=r"(?i)attachment") as caught:
            agent.run(task)
        assert "PNG" not in str(caught.value)
    with pytest.raises(ConfigError, match="Attachment"):
        Message("user", "See", attachments=["screen.png"])
    assert model.calls == []


def saved(mode, colour, kind, **options):
    Image.new(mode, (40, 20), colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


MORE = {"save_all": True, "append_images": [Image.new("RGB", (40, 20))]}
TURNED = Image.Exif()
TURNED[0x0112] = 6
GREYS = {
    "trailing data": saved("RGB", "grey", "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(9000),
    "progressive": saved("RGB", "grey", "JPEG", progressive=True),
    "CMYK": saved("CMYK", (0, 0, 0, 127), "JPEG"),
    "MPO": saved("RGB", "grey", "MPO", **MORE),
    "animated": saved("RGB", "grey", "GIF", **MORE),
    "16 bits": saved("I;16", 32768, "PNG"),
    "turned": saved("RGB", "grey", "JPEG", exif=TURNED),
}


@pytest.mark.parametrize("form", GREYS)
def test_a_picture_shows_itself_however_it_was_saved(form):
    shown = Image.open(io.BytesIO(Attachment(GREYS[form])._repr_png_()))
    assert shown.size == ((20, 40) if form == "turned" else (40, 20))
    assert shown.getpixel((5, 5)) == pytest.approx((128, 128, 128, 255), abs=3)


def test_a_pdf_may_have_junk_around_it_but_no_unfinished_part():
    junky = b"Content-Type: application/pdf\r\n\r\n" + PDF + b"<html>" * 2000
    assert Attachment(junky).media_type == "application/pdf"
    with pytest.raises(ConfigError, match="ends too soon"):
        Attachment(PDF + b"2 0 obj<</Length 900>>stream\n")


def test_a_phones_heic_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"is a HEIC image\. Convert it to JPEG"):
        Attachment(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
