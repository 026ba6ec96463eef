"""Getting a model's weights as the GGUF files that the engine reads.

They are found on disk or on the Hugging Face hub, and a Llama-style safetensors checkpoint is
converted. Once a model is here, the network is not asked again. A model that takes images has a
second file, its projector, which turns an image into tokens.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from brain._values.checks import import_extra
from brain.errors import ConfigError

DEFAULT = "unsloth/Qwen3-4B-Instruct-2507-GGUF"
FALLBACK = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:[:/](?P<file>.+))?")
_PREFERRED = ("q4_k_m", "q4_0", "q5_k_m", "q8_0")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_CONFIG_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)


class HubError(ConfigError):
    """The hub could not be reached, or would not give a model."""


def check_name(name: str) -> None:
    if not Path(name).expanduser().exists():
        _on_hub(name)


def _on_hub(name: str) -> tuple[str, str]:
    """The repository in a name that is no path here, and the file that it asks for, or ""."""
    match = _ON_HUB.fullmatch(name)
    if match is None or match["repo"].lower().endswith(".gguf"):
        raise ConfigError(
            f"There is no model file or folder at {name!r}. Give the path of a GGUF file, or a "
            f"Hugging Face repository such as {FALLBACK!r}."
        )
    return match["repo"], match["file"] or ""


def find_weights(name: str | None) -> tuple[str, Path]:
    """The model's name and its GGUF file, which is downloaded or converted if need be."""
    if name is None:
        return _default()
    if (path := Path(name).expanduser()).exists():
        return name, _from_folder(path) if path.is_dir() else path
    return name, _from_hub(name)


def find_projector(source: str | None) -> Path | None:
    """The file with which a model reads images or audio, if it has one."""
    if source is None:
        return None  # the default does not see
    name, model = find_weights(source)
    if (converted := model.with_suffix(".projector")).exists():
        return converted
    if Path(name).expanduser().exists():
        best = _best_projector([path.name for path in model.parent.iterdir()], model)
        return model.with_name(best) if best else None
    if model == _cache_path(name, ".gguf"):
        return None  # it was converted without one
    note, (repo, _) = _cache_path(name, ".projector-path"), _on_hub(name)
    if not _path_in(note) and (best := _best_projector(_files(repo), model)):
        _announce(f"Getting {best} from Hugging Face. This happens once.")
        note.write_bytes(os.fsencode(_download(repo, [best])))
    return _path_in(note)


def _default() -> tuple[str, Path]:
    """The default model or, if that cannot be downloaded, a smaller one.

    The engine asks once for each process, so a failure is not remembered beyond it.
    """
    try:
        return find_weights(DEFAULT)
    except HubError:
        _announce(
            f"The default model could not be downloaded, so the much weaker {FALLBACK} is used. "
            f'The next process tries again. To stay with this one, use "local:{FALLBACK}".'
        )
    return find_weights(FALLBACK)


def _announce(news: str) -> None:
    print(f"brain: {news}", file=sys.stderr, flush=True)


def _cache_path(key: str, suffix: str) -> Path:
    """The path of a file about a model in our cache. `v1` is the version of the cache's layout."""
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


def _path_in(note: Path) -> Path | None:
    """The path that a note in our cache holds, if that file still exists."""
    path = Path(os.fsdecode(note.read_bytes())) if note.exists() else None
    return path if path and path.is_file() else None


def _from_folder(folder: Path) -> Path:
    if best := _best_gguf([path.name for path in folder.iterdir()]):
        return folder / best
    stats = [path.stat() for path in sorted(folder.glob("*.safetensors"))]
    if not stats:
        raise ConfigError(f"The folder {str(folder)!r} has no .gguf or .safetensors file.")
    _check_convertible(folder, str(folder))
    version = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return _converted(folder, _cache_path(f"{version} {folder.resolve()}", ".gguf"))


def _best_gguf(files: list[str], wanted: str = "") -> str | None:
    """The file in the most preferred quantization. Of a model in parts, the first part."""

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
    """A repository's GGUF file. The hub is asked only if no earlier call has left one here."""
    repo, wanted = _on_hub(name)
    converted, note = _cache_path(name, ".gguf"), _cache_path(name, ".path")
    if known := converted if converted.exists() else _path_in(note):
        return known
    files = _files(repo)
    _announce(f"Getting {repo} from Hugging Face. This happens once.")
    if best := _best_gguf(files, wanted):
        stem = re.sub(r"00001-of-\d{5}\.gguf$", "", best)
        parts = [file for file in files if file.startswith(stem) and _LATER_PART.search(file)]
        path = _download(repo, [*parts, best])
        note.write_bytes(os.fsencode(path))
        return path
    tensors = [file for file in files if re.fullmatch(r"model[^/]*\.safetensors", file)]
    if wanted or not tensors or "config.json" not in files:
        what = f"GGUF file that matches {wanted!r}" if wanted else "GGUF or safetensors model"
        raise HubError(f"The repository {repo} has no {what}. Check the name.")
    folder = _download(repo, [file for file in _CONFIG_FILES if file in files]).parent
    _check_convertible(folder, repo)
    _download(repo, tensors)
    return _converted(folder, converted)


def _files(repo: str) -> list[str]:
    """The repository's files; without a hub, those that another program has left in its cache."""
    hub = import_extra("huggingface_hub", "local")
    try:
        return [file.rfilename for file in hub.model_info(repo, timeout=20).siblings or ()]
    except Exception as error:  # the hub's client raises those of its HTTP library too
        has_cache = Path(hub.constants.HF_HUB_CACHE).is_dir()
        for cached in hub.scan_cache_dir().repos if has_cache else ():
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
            if _has_vision(folder):  # first, so that whoever finds the model finds both
                _write_atomically(_convert_projector, folder, target.with_suffix(".projector"))
            _write_atomically(_convert, folder, target)
    return target


def _write_atomically(write: Callable[[Path, Path], None], folder: Path, target: Path) -> None:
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


# Converting a safetensors checkpoint

# llama.cpp knows each way of splitting text by a name, and a wrong name gives wrong tokens.
_SPLITTERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}


def _check_convertible(folder: Path, name: str) -> None:
    """Refuse a model that would convert into nonsense. It needs only the JSON files."""
    config, tokenizer = _text_config(folder), _read(folder / "tokenizer.json")
    if (
        config.get("model_type") != "llama"
        or any(config.get(key) for key in ("rope_scaling", "attention_bias", "mlp_bias"))
        or _rope(config).get("rope_type", "default") != "default"
        or _splitter(tokenizer) is None
    ):
        raise ConfigError(
            f"{name} has no GGUF file, and only safetensors of SmolLM2 and SmolVLM are "
            "converted here. Name a GGUF file, or a repository that has one."
        )


def _has_vision(folder: Path) -> bool:
    return _read(folder / "config.json").get("model_type") == "idefics3"


def _convert(folder: Path, target: Path) -> None:
    """Write the language model in `folder` as 8-bit GGUF."""
    gguf = import_extra("gguf", "local")
    config = _text_config(folder)
    heads = config["num_attention_heads"]
    key_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    _describe_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    _write(writer, folder, names, {".attn_q.": heads, ".attn_k.": key_heads})


def _convert_projector(folder: Path, target: Path) -> None:
    """Write the part of the checkpoint that reads images as 8-bit GGUF."""
    gguf = import_extra("gguf", "local")
    config, pixels = _read(folder / "config.json"), _read(folder / "preprocessor_config.json")
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(target, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(vision["image_size"])
    # The model's own 2048 pixels would cut an image into as many as 17 tiles, of seconds each.
    writer.add_vision_preproc_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    _write(writer, folder, names, {})


def _write(writer: Any, folder: Path, names: Any, rotary_heads: dict[str, int]) -> None:
    """Write the tensors that `names` knows, with one in memory at a time.

    `rotary_heads` has the number of heads in the tensors that rotary embeddings apply to, by a
    part of their names.
    """
    gguf = import_extra("gguf", "local")
    tensors = [
        (name, stored, gguf.GGMLQuantizationType[_precision(name, stored)])
        for source, stored in _tensors(folder)
        if (name := names.get_name(source.replace(".text_model.", "."), (".weight", ".bias")))
    ]
    with contextlib.closing(writer):
        for name, stored, kind in tensors:
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = stored.size // block * block_bytes
            writer.add_tensor_info(name, stored.shape, "float32", size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, stored, kind in tensors:
            values = _floats(stored)
            if heads := next((n for part, n in rotary_heads.items() if part in name), 0):
                # The checkpoint rotates the two halves of each head, and the engine adjacent rows.
                halves = values.reshape(heads, 2, -1, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            writer.write_tensor_data(gguf.quantize(values, kind))


def _text_config(folder: Path) -> dict[str, Any]:
    config = _read(folder / "config.json")
    if not _has_vision(folder):
        return config
    # The end token in SmolVLM's text_config is not the one that ends its replies.
    end = _read(folder / "generation_config.json").get("eos_token_id")
    return {**config.get("text_config", {}), "eos_token_id": end}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the model's {path.name}: {error}") from error


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config


def _splitter(tokenizer: dict[str, Any]) -> str | None:
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    return _SPLITTERS.get(tuple(step.get("type") for step in steps))


def _describe_tokenizer(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    kinds = import_extra("gguf", "local").TokenType
    tokenizer, settings = _read(folder / "tokenizer.json"), _read(folder / "tokenizer_config.json")
    tokens = [(f"[PAD{number}]", kinds.UNUSED) for number in range(config["vocab_size"])]
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number] = text, kinds.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(tokenizer))
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(bool(settings.get("add_bos_token")))
    for key, add in ("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id):
        if (ids := config.get(f"{key}_token_id")) is not None:
            add(ids[0] if isinstance(ids, list) else ids)
    if (template := folder / "chat_template.jinja").exists():
        writer.add_chat_template(template.read_text(encoding="utf-8"))
    elif (template := folder / "chat_template.json").exists():
        writer.add_chat_template(_read(template)["chat_template"])
    elif settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])


def _tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each tensor's name, and its values as stored. numpy has no bfloat16, so those are bits."""
    numpy = import_extra("numpy", "local")
    types = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, path.stat().st_size)))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, dtype = 8 + length + entry["data_offsets"][0], types[entry["dtype"]]
                yield name, numpy.memmap(path, dtype, "r", start, tuple(entry["shape"]))
        except (ValueError, KeyError) as error:
            raise ConfigError(f"{path} is damaged or already quantized: {error!r}") from error


def _precision(name: str, tensor: Any) -> str:
    """8-bit where a tensor allows it. The engine needs an image's positions as plain floats."""
    quantizable = tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and "position" not in name
    return "Q8_0" if quantizable else "F32"


def _floats(stored: Any) -> Any:
    is_bfloat = stored.dtype.kind == "u"
    return (stored.astype("<u4") << 16).view("<f4") if is_bfloat else stored.astype("<f4")
