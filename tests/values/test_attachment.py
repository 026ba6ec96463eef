import io
import pickle
import random

import pytest
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps, ImageStat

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


def photo(kind="JPEG", **options):
    """A file with soft shapes and grain, which PNG compresses as badly as a photograph."""
    noise = random.Random(0).randbytes
    shapes = Image.frombytes("RGB", (12, 9), noise(324)).resize((800, 600), Image.BICUBIC)
    grain = Image.frombytes("L", (800, 600), noise(480_000)).filter(ImageFilter.GaussianBlur(0.6))
    Image.blend(shapes, grain.convert("RGB"), 0.2).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def blacked_out(picture):
    ImageDraw.Draw(picture).rectangle((101, 101, 500, 400), "black", "red")
    return picture


def shrunk(picture):
    picture.thumbnail((400, 400))
    return picture


EDITS = {
    "resized": lambda picture: picture.resize((600, 450)),
    "cropped": lambda picture: picture.crop((3, 5, 700, 500)),
    "rotated": lambda picture: picture.rotate(90, expand=True),
    "grey": lambda picture: picture.convert("L"),
    "opaque": lambda picture: picture.convert("RGBA"),
    "drawn on": blacked_out,
    "shrunk in place": shrunk,
}


@pytest.mark.parametrize("quality", [50, 75, 95])
def test_a_photo_keeps_its_size(quality):
    data = photo(quality=quality)
    assert len(Attachment(opened(data)).data) < 1.1 * len(data)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_photo_stays_small_and_has_the_edit(edit):
    picture = EDITS[edit](opened(data := photo()))
    made = Attachment(picture)
    assert made.media_type == "image/jpeg" and len(made.data) < 2 * len(data)
    errors = ImageChops.difference(opened(made.data).convert("RGB"), picture.convert("RGB"))
    assert opened(made.data).size == picture.size and max(ImageStat.Stat(errors).mean) < 4
    assert max(most for _, most in errors.getextrema()) < 64


def test_a_cameras_photo_is_upright_and_loses_its_metadata():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Acme"})
    data = photo(exif=exif, comment="At home")
    data = data[:2] + data[20:]  # a camera writes no JFIF header
    for picture in opened(data), opened(data).copy():
        made = Attachment(picture)
        assert (made.media_type, opened(made.data).size) == ("image/jpeg", (600, 800))
        assert b"Acme" not in made.data and b"At home" not in made.data


def test_what_jpeg_would_harm_stays_exact():
    clear, jpeg = opened(photo()), opened(photo())
    clear.putalpha(128)
    two_tone = ImageOps.grayscale(jpeg).point(lambda level: 255 * (level > 128))
    drawing = blacked_out(Image.new("RGB", (800, 600), "white"))
    for picture in clear, two_tone, drawing, jpeg.quantize(), opened(photo("PNG")).rotate(90):
        assert opened(Attachment(picture).data).tobytes() == picture.tobytes()


def test_the_media_type_chooses_how_a_pil_image_is_saved():
    assert Attachment(opened(photo()), "image/png").data.startswith(b"\x89PNG")
    assert opened(Attachment(opened(photo("PNG")), "image/jpeg").data).format == "JPEG"
    with pytest.raises(ConfigError, match="is image/png, not image/jpeg"):
        Attachment(Image.new("RGBA", (4, 4)), "image/jpeg")
