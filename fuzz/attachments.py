"""Any bytes as an attachment. It gives one that can be shown, or a ConfigError."""

import io
import wave

import atheris
from harness import fuzz
from PIL import Image

with atheris.instrument_imports(include=["brain._values.attachment", "brain._values.attachment"]):
    from brain._values.attachment import TYPES
    from brain.errors import ConfigError
    from brain.patterns import Attachment


def image(kind, mode="RGB"):
    (exif := Image.Exif())[0x112] = 6  # turned on its side
    Image.linear_gradient("L").resize((9, 5)).convert(mode).save(f := io.BytesIO(), kind, exif=exif)
    return f.getvalue()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(32))
    return file.getvalue()


def target(data):
    try:
        file = Attachment(data)
    except ConfigError:
        return
    assert file.data == data and file.media_type in TYPES
    assert (file._repr_png_() or b"\x89PNG").startswith(b"\x89PNG")


if __name__ == "__main__":
    images = [*map(image, ["png", "jpeg", "gif", "webp"]), image("png", "I;16"), image("png", "P")]
    mp3 = b"ID3\x04\0\0\0\0\0\x02ab\xff\xfb" + bytes(40)
    fuzz(target, [*images, sound(), mp3, b"%PDF-1.4\n1 0 obj\n<<>>\nendobj\n%%EOF\n"])
