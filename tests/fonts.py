"""The only fonts that the tests' browser sees, so that a machine's own cannot change a result."""

import html
import os
import sys
from pathlib import Path

import pytest

UNPACKED = Path(sys.prefix, "fonts")  # by .ci/fonts

FILES = [
    "DejaVuSans.ttf",
    "DejaVuSans-Bold.ttf",
    "LiberationSans-Regular.ttf",
    "LiberationSans-Bold.ttf",
    "LiberationSans-Italic.ttf",
    "NotoSans-Regular.ttf",
    "NotoSans-Bold.ttf",
    "NotoSans-Italic.ttf",
    "NotoSerif-Regular.ttf",
    "NotoSerif-Bold.ttf",
    "NotoSansMono-Regular.ttf",
    "NotoSansMono-Bold.ttf",
    "NotoSansArabic-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "NotoColorEmoji.ttf",
    "NotoSerifTibetan-Regular.ttf",
]

# Chromium asks for Arial where a page says `sans-serif`, and Times New Roman for `serif`.
CONFIG = """<fontconfig>
  <dir>{folder}/files</dir>
  <cachedir>{folder}/cache</cachedir>
  <alias><family>Arial</family><prefer><family>Noto Sans</family></prefer></alias>
  <alias><family>Times New Roman</family><prefer><family>Noto Serif</family></prefer></alias>
  <alias><family>monospace</family><prefer><family>Noto Sans Mono</family></prefer></alias>
  <match><edit name="family" mode="append_last"><string>Noto Sans</string></edit></match>
</fontconfig>"""


def write_fontconfig(folder):
    """The path of a new fontconfig file, which offers `FILES` and nothing else."""
    found = {path.name: path for path in UNPACKED.rglob("*.tt[fc]")}
    if missing := [name for name in FILES if name not in found]:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{missing[0]} is not in {UNPACKED}. With apt-get on PATH, make test installs it.")
    (folder / "files").mkdir()
    for name in FILES:
        (folder / "files" / name).symlink_to(found[name])
    (folder / "fonts.conf").write_text(CONFIG.format(folder=html.escape(str(folder))), "utf-8")
    return folder / "fonts.conf"
