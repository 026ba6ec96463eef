"""A checkpoint of a few kilobytes, which babbles: enough to run the real engine in no time."""

import json

import numpy

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(folder, template=CHATML, *, sees=False):
    """It says only the letters a to z, and never ends a reply unless a schema makes it."""
    folder.mkdir(parents=True)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = ["<|im_start|>", "<|im_end|>", "ab", *map(chr, [*visible, *range(256, 324)])]
    tokens += ["<fake_token_around_image>", "<global-img>", "ĊĊ"] if sees else []
    shapes = {
        "model.embed_tokens": (len(tokens), 32),
        "lm_head": (len(tokens), 32),
        "model.norm": (32,),
    }
    for name in "input_layernorm", "post_attention_layernorm":
        shapes[f"model.layers.0.{name}"] = (32,)
    for name in [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        shapes[f"model.layers.0.{name}_proj"] = (32, 32)
    dice = numpy.random.default_rng(0)
    tensors = {name: dice.normal(len(shape) == 1, 0.02, shape) for name, shape in shapes.items()}
    tensors["model.embed_tokens"][:, 0] = 1
    tensors["lm_head"][[tokens.index(letter) for letter in "abcdefghijklmnopqrstuvwxyz"], 0] = 4
    tensors = {f"{name}.weight": values for name, values in tensors.items()}
    if sees:
        tensors = {name.replace("model.", "model.text_model."): v for name, v in tensors.items()}
        tensors |= vision_tensors(dice)
    header, data = {}, b""
    for name, values in tensors.items():
        start, data = len(data), data + values.astype("<f2").tobytes()
        entry = {"dtype": "F16", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[name] = entry
    head = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    config = {"model_type": "llama", "vocab_size": len(tokens), "rms_norm_eps": 1e-5}
    config |= {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 2**16}
    config |= {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    tokenizer = {
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": n, "content": tokens[n], "special": True} for n in (0, 1)],
    }
    files = {
        "config": config,
        "tokenizer": tokenizer,
        "tokenizer_config": {"chat_template": template},
    }
    if sees:
        vision = {"image_size": 32, "patch_size": 8, "hidden_size": 32, "intermediate_size": 64}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "layer_norm_eps": 1e-6}
        parts = {"text_config": config, "vision_config": vision}
        files["config"] = {"model_type": "idefics3", "scale_factor": 2, **parts}
        files["generation_config"] = {"eos_token_id": 1}
        files["preprocessor_config"] = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def vision_tensors(dice):
    """Random eyes, and attention strong enough that what they see changes the babble."""
    shapes = {"embeddings.patch_embedding": (32, 3, 8, 8), "post_layernorm": (32,)}
    layer = {"layer_norm1": (32,), "layer_norm2": (32,), "mlp.fc1": (64, 32), "mlp.fc2": (32, 64)}
    layer |= {f"self_attn.{x}_proj": (32, 32) for x in ("q", "k", "v", "out")}
    shapes |= {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    tensors = {"model.vision_model.embeddings.position_embedding.weight": numpy.zeros((16, 32))}
    for name, shape in shapes.items():
        tensors[f"model.vision_model.{name}.weight"] = dice.normal(len(shape) == 1, 0.1, shape)
        tensors[f"model.vision_model.{name}.bias"] = numpy.zeros(shape[0])
    tensors["model.connector.modality_projection.proj.weight"] = dice.normal(0, 1, (32, 128))
    attention = "model.text_model.layers.0.self_attn"
    tensors[f"{attention}.v_proj.weight"] = numpy.diag([0] + [1] * 31)
    tensors[f"{attention}.o_proj.weight"] = numpy.eye(32) * 10
    return tensors
