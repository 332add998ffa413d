"""Writes a checkpoint of a named shape, one file per layer: python -m benchmarks.checkpoints SHAPE FOLDER

It is a Llama, or one of `mixtures`. With a shape such as 7b+awq, its linear layers are in that format.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from safetensors.torch import _TYPES, save_file

from benchmarks import formats, mixtures
from quantshard.formats import Site, format_for

SHAPES: dict[str, dict[str, int]] = {
    "tiny": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 1000},
    "0.7b": {"num_hidden_layers": 2},
    "7b": {},
    "70b": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "405b": {
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_hidden_layers": 126,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
}
_SPARSE = {"70b", "405b", *mixtures.CONFIGS}
_NF4 = {
    name: {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "bfloat16",
        "bnb_4bit_use_double_quant": name.endswith("double"),
    }
    for name in ("nf4", "nf4-double")
}
_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


def _write_random(path: Path, tensors: dict[str, torch.Tensor], format_name: str) -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    values: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        if format_name and key.endswith("_proj.weight"):
            layer = formats.random_layer(format_name, tensor.shape[0], tensor.shape[1], device)
            values |= {key.removesuffix("weight") + suffix: value.cpu() for suffix, value in layer.items()}
        else:
            value = torch.empty_like(tensor, device=device)
            values[key] = (value.normal_(std=0.02) if value.ndim > 1 else value.fill_(1)).cpu()
    save_file(values, path, {"format": "pt"})
    return list(values)


def write_sparse(path: Path, tensors: dict[str, torch.Tensor]) -> list[str]:
    """A header, the few tensors that have values, and a hole: it reads as zeros, and takes no room."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size, names = 0, {dtype: name for name, dtype in _TYPES.items()}
    for key, tensor in sorted(tensors.items(), key=lambda entry: entry[1].is_meta):
        offsets = [size, size := size + tensor.nbytes]
        entries[key] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    values = b"".join(tensor.numpy().tobytes() for tensor in tensors.values() if not tensor.is_meta)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + values)
        file.truncate(8 + len(header) + size)
    return list(tensors)


def _as_nf4(tensors: dict[str, torch.Tensor], settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The entries of a sparse checkpoint that is stored in NF4. Only the tables and the settings have values."""
    quant_format: Any = format_for(settings)
    tables, entries = quant_format.encode(torch.randn(64, 64, dtype=torch.bfloat16), settings), {}
    for key, tensor in tensors.items():
        if not key.endswith("_proj.weight"):
            entries[key] = tensor
            continue
        parts = quant_format.layout(Site([key], tensor.shape[0], tensor.shape[1], settings), None).parts
        own = tables | {part.suffix: torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts}
        state = json.loads(bytes(tables[_NF4_STATE].tolist())) | {"shape": tensor.shape}
        text = json.dumps(state | {"nested_offset": 0} if "nested_offset" in state else state).encode()
        own[_NF4_STATE] = torch.tensor(list(text + b" " * (-len(text) % 8)), dtype=torch.uint8)
        entries |= {key.removesuffix("weight") + suffix: value for suffix, value in own.items()}
    return entries


def _llama(shape: str, format_name: str, folder: Path) -> dict[str, torch.Tensor]:
    config = tf.LlamaConfig(**SHAPES[shape], architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        tensors = tf.LlamaForCausalLM(config).bfloat16().state_dict()
    if format_name in _NF4:
        config.quantization_config = _NF4[format_name]
        tensors = _as_nf4(tensors, _NF4[format_name])
    elif format_name:
        config.quantization_config = formats.CONFIGS[format_name]
    config.save_pretrained(folder)
    return tensors


def _mixture(name: str, folder: Path) -> dict[str, torch.Tensor]:
    folder.mkdir(parents=True, exist_ok=True)
    write_config(name, folder)
    return dict(mixtures.entries(name))


def write_config(shape: str, folder: Path) -> None:
    config = mixtures.CONFIGS.get(shape) or {"model_type": "llama", **SHAPES[shape]}
    (folder / "config.json").write_text(json.dumps(config))


def write(shape: str, folder: Path) -> None:
    shape, _, format_name = shape.partition("+")
    tensors = _mixture(shape, folder) if shape in mixtures.CONFIGS else _llama(shape, format_name, folder)
    files: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        files.setdefault(f"model-{key.split('.')[2] if '.layers.' in key else 'ends'}.safetensors", {})[key] = tensor
    index: dict[str, str] = {}
    torch.manual_seed(0)
    for name, part in files.items():
        path = folder / name
        is_sparse = shape in _SPARSE or format_name in _NF4
        keys = write_sparse(path, part) if is_sparse else _write_random(path, part, format_name)
        index |= dict.fromkeys(keys, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
