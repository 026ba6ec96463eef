"""Finding a model's GGUF files: on disk, in a cache, or on the Hugging Face hub."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import platformdirs

from brain._values.checks import import_extra
from brain.errors import ConfigError
from brain.models._local.conversion import check_convertible, convert, convert_projector, has_vision

DEFAULT = "unsloth/Qwen3-4B-Instruct-2507-GGUF"
FALLBACK = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:[:/](?P<file>.+))?")
_PREFERRED = ("q4_k_m", "q4_0", "q5_k_m", "q8_0")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_DESCRIPTION = (
    *("config.json", "generation_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)


class HubError(ConfigError):
    """The hub could not be reached, or would not give a model."""


def check_name(name: str) -> None:
    if not (Path(name).expanduser().exists() or _on_hub(name)):
        raise ConfigError(
            f"There is no model file or folder at {name!r}. Give the path of a GGUF file, or a "
            f"Hugging Face repository such as {FALLBACK!r}."
        )


def _on_hub(name: str) -> re.Match[str] | None:
    match = _ON_HUB.fullmatch(name)
    return None if match is None or match["repo"].lower().endswith(".gguf") else match


def find_weights(name: str | None) -> tuple[str, Path]:
    """The model's name and its GGUF file. Once that is here, the network is not asked again."""
    if name is None:
        return _default()
    check_name(name)
    path = Path(name).expanduser()
    if path.exists():
        return name, _from_folder(path) if path.is_dir() else path
    return name, _remembered(name) or _from_hub(name)


def find_projector(source: str | None) -> Path | None:
    """The file with which a model reads images or audio, if it has one."""
    name, model = find_weights(source)
    if (converted := model.with_suffix(".projector")).exists():
        return converted
    if Path(name).expanduser().exists():
        best = _best_projector([path.name for path in model.parent.iterdir()], model)
        return model.with_name(best) if best else None
    if source is None or model == _place(name, ".gguf"):
        return None  # the default, and a model that was converted without one
    note, match = _place(name, ".projector-path"), _on_hub(name)
    assert match is not None
    if not _noted(note) and (best := _best_projector(_files(match["repo"]), model)):
        _announce(f"Getting {best} from Hugging Face. This happens once.")
        note.write_bytes(os.fsencode(_download(match["repo"], [best])))
    return _noted(note)


def _default() -> tuple[str, Path]:
    if path := _remembered(DEFAULT):
        return DEFAULT, path
    refused = _place(DEFAULT, ".refused")
    if not (refused.exists() and _remembered(FALLBACK)):
        try:
            return find_weights(DEFAULT)
        except HubError:
            refused.touch()
    _announce(
        f"The default model could not be downloaded, so the much weaker {FALLBACK} is used. "
        f'To try again, use the model "local:{DEFAULT}" once.'
    )
    return find_weights(FALLBACK)


def _announce(news: str) -> None:
    print(f"brain: {news}", file=sys.stderr, flush=True)


def _place(key: str, suffix: str) -> Path:
    """Where something about a model is kept. The names' `v1` is the version of the layout."""
    root = os.environ.get("BRAIN_CACHE_DIR") or platformdirs.user_cache_dir("brain", False)
    folder = Path(root).expanduser() / "models-v1"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot keep models in {folder}: {error}. Set BRAIN_CACHE_DIR."
        ) from None
    label = re.sub(r"[^\w.-]+", "-", key)[-48:].lstrip("-.")
    return folder / f"{label}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:10]}{suffix}"


def _remembered(name: str) -> Path | None:
    if (converted := _place(name, ".gguf")).exists():
        return converted
    return _noted(_place(name, ".path"))


def _noted(note: Path) -> Path | None:
    path = Path(os.fsdecode(note.read_bytes())) if note.exists() else None
    return path if path and path.is_file() else None


def _from_folder(folder: Path) -> Path:
    if best := _best_gguf([path.name for path in folder.iterdir()]):
        return folder / best
    stats = [path.stat() for path in sorted(folder.glob("*.safetensors"))]
    if not stats:
        raise ConfigError(f"The folder {str(folder)!r} has no .gguf or .safetensors file.")
    check_convertible(folder, str(folder))
    version = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return _converted(folder, _place(f"{version} {folder.resolve()}", ".gguf"))


def _best_gguf(files: list[str], wanted: str = "") -> str | None:
    def rank(file: str) -> tuple[int, int, str]:
        ranks = (rank for rank, kind in enumerate(_PREFERRED) if kind in file.lower())
        return next(ranks, len(_PREFERRED)), len(file), file

    models = [
        file
        for file in files
        if (low := file.lower()).endswith(".gguf") and wanted.lower() in low
        if "mmproj" not in low and not _LATER_PART.search(low)
    ]
    return min(models, key=rank, default=None)


def _best_projector(files: list[str], model: Path) -> str | None:
    """Of several, the closest to the model in name, since a folder may hold many models."""

    def rank(file: str) -> tuple[int, int, str]:
        name = re.sub(r"mmproj[-_.]?", "", Path(file).name.lower())
        shared = os.path.commonprefix([name, model.name.lower()])  # noqa: RUF071 (names, not paths)
        return -len(shared), len(file), file

    projectors = [file for file in files if re.search(r"(?i)mmproj.*\.gguf$", file)]
    return min(projectors, key=rank, default=None)


def _from_hub(name: str) -> Path:
    match = _on_hub(name)
    assert match is not None
    repo, wanted = match["repo"], match["file"] or ""
    files = _files(repo)
    _announce(f"Getting {repo} from Hugging Face. This happens once.")
    if best := _best_gguf(files, wanted):
        stem = re.sub(r"00001-of-\d{5}\.gguf$", "", best)
        parts = [file for file in files if file.startswith(stem) and _LATER_PART.search(file)]
        path = _download(repo, [*parts, best])
        _place(name, ".path").write_bytes(os.fsencode(path))
        return path
    tensors = [file for file in files if re.fullmatch(r"model[^/]*\.safetensors", file)]
    if wanted or not tensors or "config.json" not in files:
        what = f"GGUF file that matches {wanted!r}" if wanted else "GGUF or safetensors model"
        raise HubError(f"The repository {repo} has no {what}. Check the name.")
    folder = _download(repo, [file for file in _DESCRIPTION if file in files]).parent
    check_convertible(folder, repo)
    _download(repo, tensors)
    return _converted(folder, _place(name, ".gguf"))


def _files(repo: str) -> list[str]:
    """The repository's files; without a hub, those that another program has left in its cache."""
    hub = import_extra("huggingface_hub", "local")
    try:
        return [file.rfilename for file in hub.model_info(repo, timeout=20).siblings or ()]
    except Exception as error:  # the hub's client raises those of its HTTP library too
        for cached in (
            hub.scan_cache_dir().repos if Path(hub.constants.HF_HUB_CACHE).is_dir() else ()
        ):
            if cached.repo_id == repo and (revision := cached.refs.get("main")):
                return [file.file_name for file in revision.files]
        raise _unavailable(repo, error) from error


def _download(repo: str, files: list[str]) -> Path:
    """Fetch the files, with a progress bar on stderr, and give the path of the last."""
    hub = import_extra("huggingface_hub", "local")
    try:
        return [Path(hub.hf_hub_download(repo, file)) for file in files][-1]
    except Exception as error:
        raise _unavailable(repo, error) from error


def _unavailable(repo: str, error: Exception) -> HubError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return HubError(
        f"Could not download {repo} from Hugging Face ({reason}). Check the name and the "
        'network, or name a GGUF file on this machine: "local:PATH".'
    )


def _converted(folder: Path, target: Path) -> Path:
    """Convert once. Other processes wait for the lock, and never see half a file."""
    if target.exists():
        return target
    with import_extra("filelock", "local").FileLock(target.with_suffix(".lock")):
        if not target.exists():
            _announce("Converting the model for this machine. This happens once.")
            if has_vision(folder):  # first, so that whoever finds the model finds both
                _publish(convert_projector, folder, target.with_suffix(".projector"))
            _publish(convert, folder, target)
    return target


def _publish(write: Callable[[Path, Path], None], folder: Path, target: Path) -> None:
    partial = target.with_suffix(".partial")
    try:
        write(folder, partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except KeyError as error:
        raise ConfigError(
            f"The model in {folder} does not state its {error}. Name a GGUF file in its place."
        ) from None
    finally:
        partial.unlink(missing_ok=True)
