"""Tiny checkpoints in the formats in which quantized models are published.

Each has a `twin` folder: an unquantized checkpoint of the decoded values, which tests use as the reference.
"""

import functools
import json
import shutil
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support import jobs, packers
from tests.support.checkpoints import checkpoint
from tests.support.ranks import require, scratch

FORMATS = ["awq", "gptq", "fp8", "mixed", "eetq"]
"""One of each. "mixed" is compressed-tensors with several schemes, and "eetq" a 16-bit checkpoint to quantize."""

_QUANTIZED = ("_proj", "_proj_with_mqa", "fc1", "fc2", "w1", "w2", "w3")
_MIXTURE = {
    "Linear": "int4-zeros",
    "re:.*self_attn": "float8",
    "re:.*gate_proj$": "nvfp4",
    "model.layers.1.self_attn.v_proj": "int8",
}


def _mixed_config():
    groups = {}
    for target, variant in _MIXTURE.items():
        config = packers.VARIANTS[variant][0]
        groups[variant] = {**config["config_groups"]["group_0"], "targets": [target], "format": config["format"]}
    ignored = ["lm_head", r"re:.*\.0\.mlp\.up_proj", r"re:.*experts\.2\.up_proj"]
    return {**config, "format": "mixed-precision", "config_groups": groups, "ignore": ignored}


def _variant_in_mixture(path):
    if path.endswith((".0.mlp.up_proj", "experts.2.up_proj")):
        return None
    return _MIXTURE.get(path) or ("float8" if "self_attn" in path else "nvfp4" if "gate_" in path else "int4-zeros")


def _save(tensors, folder):
    tensors = {key: value.contiguous().clone() for key, value in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def published(name, kind="biased", experts=None):
    """The folder of a `kind` model in format `name`. `experts` may force the "fused" or "apart" layout."""
    require("transformers>=5")
    return _published(name, kind, experts)


def _pack(name, path, matrix):
    """Quantizes a matrix (out, in). Returns the stored tensors by suffix, and the decoded matrix."""
    variant = _variant_in_mixture(path) if name == "mixed" else name
    if variant is None:
        return {"weight": matrix}, matrix
    if name == "eetq":
        return packers.eetq_from(matrix)
    return packers.VARIANTS[variant][1](*matrix.shape, matrix.float().std().item())


def pack_stack(name, key, stack, is_transposed, is_apart):
    """Quantizes a stack of experts. Returns the stored tensors by key, and the decoded stack in the same shape."""
    path, _, own_name = key.rpartition(".")
    keeps_order = not is_apart and name.startswith(("fp8", "float8", "int8"))  # These codes take the stack's name.
    orient = (lambda tensor: tensor.mT) if is_transposed and not keeps_order else (lambda tensor: tensor)
    projections = ["gate_proj", "up_proj"] if is_apart and own_name == "gate_up_proj" else [own_name]
    tensors, matrices = {}, []
    for index, expert in enumerate(orient(stack)):
        for projection, matrix in zip(projections, expert.chunk(len(projections)), strict=True):
            layer = f"{path}.{index}.{projection}"
            parts, decoded = _pack(name, layer, matrix)
            matrices.append(decoded.float())
            for suffix, part in parts.items():
                fused_key = key + f"_{suffix}".removeprefix("_weight")
                tensors.setdefault(f"{layer}.{suffix}" if is_apart else fused_key, []).append(part)
    stored = {key: parts[0] if is_apart else torch.stack(parts) for key, parts in tensors.items()}
    return stored, orient(torch.cat(matrices).view(orient(stack).shape))


@functools.cache
def _published(name, kind, experts):
    """`stored.json` has a digest of each tensor that a save of the model must write."""
    folder = shutil.copytree(checkpoint(kind), Path(scratch(), name))
    shutil.copytree(checkpoint(kind), folder / "twin")
    stored, twin = {}, load_file(f"{checkpoint(kind)}/model.safetensors")
    if experts == "fused":
        twin = tf.AutoModelForCausalLM.from_pretrained(checkpoint(kind), dtype=torch.bfloat16).state_dict()
    torch.manual_seed(0)
    for key, value in list(twin.items()):
        path = key.removesuffix(".weight")
        if value.ndim == 3:
            is_transposed = kind.endswith(("gpt_oss", "llama4_text"))
            tensors, twin[key] = pack_stack(name, key, value, is_transposed, experts == "apart")
            stored |= tensors
        elif value.ndim == 2 and name != "mxfp4" and path.endswith(_QUANTIZED):
            tensors, twin[key] = _pack(name, path, value)
            stored |= {f"{path}.{suffix}": tensor for suffix, tensor in tensors.items()}
        else:
            stored[key] = value
    _save({key: value.float() for key, value in twin.items()}, folder / "twin")
    (folder / "stored.json").write_text(json.dumps({key: jobs.digest(value) for key, value in stored.items()}))
    if name == "eetq":
        (folder / "eetq").touch()
    else:
        _save(stored, folder)
        configure(folder, _mixed_config() if name == "mixed" else packers.VARIANTS[name][0])
    return str(folder)


def stored_bits(path):
    return json.loads(Path(path, "stored.json").read_text())


def bits_in(folder):
    return {key: jobs.digest(value) for key, value in load_file(f"{folder}/model.safetensors").items()}


def stored_bytes(path):
    sizes = [each.split(" ", 1) for each in stored_bits(path).values()]
    shapes = [(getattr(torch, dtype[6:]), json.loads(rest.rpartition(" ")[0])) for dtype, rest in sizes]
    return sum(torch.Size(shape).numel() * dtype.itemsize for dtype, shape in shapes)


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def edited(path, tensors=None, **settings):
    """A copy with other settings. `tensors` edits the checkpoint's dict in place."""
    folder = shutil.copytree(path, Path(scratch(), "copy"))
    if settings:
        configure(folder, settings)
    if tensors:
        tensors(stored := load_file(f"{path}/model.safetensors"))
        _save(stored, folder)
    return str(folder)


def undeclared(name, kind="plain"):
    """A 16-bit config beside quantized tensors: those of a packer, or "modelopt" for NVIDIA's FP8."""

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            matrix = tensors.pop(key).float()
            if name == "modelopt":
                scale = matrix.abs().max() / 448
                parts = {"weight": (matrix / scale).to(packers.E4M3), "weight_scale": scale, "input_scale": scale}
            else:
                parts = packers.VARIANTS[name][1](*matrix.shape, 0.1)[0]
            tensors |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}

    return edited(checkpoint(kind), quantize)


def in_files(path, layout):
    """A copy as one .bin, or with every layer's tensors spread over three files."""
    folder = Path(edited(path))
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if layout == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
        return str(folder)
    files = {key: f"model-{index % 3}.safetensors" for index, key in enumerate(sorted(tensors))}
    for name in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder)
