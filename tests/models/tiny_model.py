"""A checkpoint of a few kilobytes, which babbles: enough to run the real engine in no time."""

import json

import numpy

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(folder, template=CHATML):
    """It says only the letters a to z, and never ends a reply unless a schema makes it."""
    folder.mkdir(parents=True)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = ["<|im_start|>", "<|im_end|>", "ab", *map(chr, [*visible, *range(256, 324)])]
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
    header, data = {}, b""
    for name, values in tensors.items():
        start, data = len(data), data + values.astype("<f2").tobytes()
        entry = {"dtype": "F16", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[f"{name}.weight"] = entry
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
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
