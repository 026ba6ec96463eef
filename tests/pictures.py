"""Small files of each kind that can be attached."""

import io
import random
import wave

from PIL import Image

PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
MP3 = b"\xff\xfb\x90\x00" + bytes(413)


def image(kind="PNG", size=(32, 32), seed=0):
    """Noise, so that it does not compress."""
    noise = random.Random(seed).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, noise).save(file := io.BytesIO(), kind)
    return file.getvalue()


def wav():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    return file.getvalue()
