"""Turning a Llama-style safetensors checkpoint into the GGUF files that the engine reads.

A model that sees has a second file, its projector, which turns an image into tokens.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from brain._values.checks import import_extra
from brain.errors import ConfigError

# llama.cpp knows each way of splitting text by a name, and a wrong name gives wrong tokens.
_SPLITTERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}


def check_convertible(folder: Path, name: str) -> None:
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


def has_vision(folder: Path) -> bool:
    return _read(folder / "config.json").get("model_type") == "idefics3"


def convert(folder: Path, target: Path) -> None:
    """Write the language model in `folder` as 8-bit GGUF."""
    gguf = import_extra("gguf", "local")
    config = _text_config(folder)
    writer = gguf.GGUFWriter(target, "llama")
    _describe_network(writer, config)
    _describe_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    _write(writer, folder, names, lambda name, values: _in_engine_order(name, values, config))


def convert_projector(folder: Path, target: Path) -> None:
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
    _write(writer, folder, names, lambda _, values: values)


def _write(writer: Any, folder: Path, names: Any, arrange: Callable[[str, Any], Any]) -> None:
    """Write the tensors that `names` knows, with one in memory at a time."""
    gguf = import_extra("gguf", "local")
    kinds = gguf.GGMLQuantizationType
    tensors = [
        (name, stored, dtype)
        for source, stored, dtype in _tensors(folder)
        if (name := names.get_name(source.replace(".text_model.", "."), (".weight", ".bias")))
    ]
    try:
        for name, stored, _ in tensors:
            kind = kinds.Q8_0 if _quantizable(name, stored) else kinds.F32
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = stored.size // block * block_bytes
            writer.add_tensor_info(name, stored.shape, "float32", size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, stored, dtype in tensors:
            values = arrange(name, _floats(stored, dtype))
            writer.write_tensor_data(
                gguf.quantize(values, kinds.Q8_0) if _quantizable(name, stored) else values
            )
    finally:
        writer.close()


def _text_config(folder: Path) -> dict[str, Any]:
    config = _read(folder / "config.json")
    if not has_vision(folder):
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


def _describe_network(writer: Any, config: dict[str, Any]) -> None:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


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


def _tensors(folder: Path) -> Iterator[tuple[str, Any, str]]:
    """Each tensor's name, values as stored, and type. numpy has no bfloat16, so those are bits."""
    numpy = import_extra("numpy", "local")
    types = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, path.stat().st_size)))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, dtype = 8 + length + entry["data_offsets"][0], entry["dtype"]
                yield name, numpy.memmap(path, types[dtype], "r", start, (*entry["shape"],)), dtype
        except (ValueError, KeyError) as error:
            raise ConfigError(f"{path} is damaged or already quantized: {error!r}") from error


def _quantizable(name: str, tensor: Any) -> bool:
    """The engine adds an image's positions to its patches, and can add only plain floats."""
    return bool(tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and "position" not in name)


def _floats(stored: Any, dtype: str) -> Any:
    return (stored.astype("<u4") << 16).view("<f4") if dtype == "BF16" else stored.astype("<f4")


def _in_engine_order(name: str, values: Any, config: dict[str, Any]) -> Any:
    """The checkpoint rotates the two halves of each head; the engine rotates neighbouring rows."""
    heads = config["num_attention_heads"]
    if ".attn_k." in name:
        heads = config.get("num_key_value_heads", heads)
    elif ".attn_q." not in name:
        return values
    return values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
