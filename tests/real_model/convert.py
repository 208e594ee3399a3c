"""From a Llama-shaped checkpoint to the GGUF file that llama.cpp loads.

llama.cpp's own converter needs PyTorch, which is many times the size of the model.
"""

import json

import gguf
import numpy as np


def convert(checkpoint, target):
    """`checkpoint` is a folder with config.json, tokenizer.json and bfloat16 weights."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA])
    _describe_network(writer, config)
    _describe_tokenizer(writer, config, json.loads((checkpoint / "tokenizer.json").read_bytes()))
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in _tensors(checkpoint / "model.safetensors"):
        layer, _, kind = name.rpartition(".")
        if layer.endswith(("q_proj", "k_proj")):
            weights = weights[_rotary_order(len(weights), head_size)]
        precision = np.float32 if weights.ndim == 1 else np.float16
        writer.add_tensor(f"{names[layer]}.{kind}", weights.astype(precision))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_network(writer, config):
    setters = {
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "max_position_embeddings": writer.add_context_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }
    for member, add in setters.items():
        add(config[member])


def _describe_tokenizer(writer, config, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    tokens = [by_id[number] for number in range(len(by_id))]
    control = {added["content"] for added in tokenizer["added_tokens"]}
    kinds = [
        gguf.TokenType.CONTROL if each in control else gguf.TokenType.NORMAL for each in tokens
    ]
    writer.add_tokenizer_model("gpt2")  # byte-level BPE
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path):
    """Each tensor of a safetensors file: a length, a JSON index of that length, then the data."""
    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        data = np.memmap(path, np.uint8, "r", offset=file.tell())
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 is read")
        # A bfloat16 is the upper half of a float32.
        halves = data[slice(*entry["data_offsets"])].view("<u2")
        yield name, np.left_shift(halves, 16, dtype=np.uint32).view("f4").reshape(entry["shape"])


def _rotary_order(rows, head_size):
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    half = head_size // 2
    return [
        head + row + offset
        for head in range(0, rows, head_size)
        for row in range(half)
        for offset in (0, half)
    ]
