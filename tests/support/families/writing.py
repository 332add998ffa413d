"""Writes the checkpoint of a release, and beside it a `twin` folder with the decoded values in float32."""

import copy
import functools
import json
import re
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support import formats, packers
from tests.support.families.architectures import ARCHITECTURES
from tests.support.families.releases import RELEASES
from tests.support.ranks import require, scratch

_BUILTIN_TYPES = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}
_PUBLISHED_KEYS = {
    "deepseek_v4": {
        r"^model\.": "",
        "^embed_tokens": "embed",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm": ".attn.kv_norm",
    },
    "kimi_k25": {
        r"^(language_model\.model)\.blocks": r"\1.layers",
        r"^model\.mm_": "mm_",
        r"encoder\.patch_embed": "patch_embed",
    },
}
"""Where transformers' own save differs from the published checkpoints."""


def auto_class(path):
    has_tower = "vision_config" in json.loads(Path(path, "config.json").read_text())
    return "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"


def _unquantized(fields):
    """The tensors of a random 16-bit model, under their published keys."""
    config = tf.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    torch.manual_seed(0)
    auto = tf.AutoModelForImageTextToText if "vision_config" in fields else tf.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):  # DeepSeek-V4's first layers route by the token's id.
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point():
            tensor += 0.03 * torch.randn_like(tensor)
    model.save_pretrained(folder := scratch())
    tensors = load_file(f"{folder}/model.safetensors")
    for pattern, published in _PUBLISHED_KEYS.get(fields["model_type"], {}).items():
        tensors = {re.sub(pattern, published, key): value for key, value in tensors.items()}
    return tensors


def _quantized(release, key, value):
    """The stored tensors by key, and the decoded value, for one tensor of the 16-bit checkpoint."""

    def packer_for(path):
        return next((packer for pattern, packer in release.layers.items() if re.search(pattern, path)), None)

    def pack(path, matrix):
        tensors, decoded = packer_for(path)(*matrix.shape, 0.04)
        return {f"{path}.{suffix}": tensor for suffix, tensor in tensors.items()}, decoded.float()

    path, _, name = key.rpartition(".")
    if value.ndim == 3 and release.architecture == "gpt_oss":
        return formats.pack_stack("mxfp4", key, value, is_transposed=True, is_apart=False)
    if value.ndim == 3 and name.endswith("_proj"):  # Quantizers store each of these experts' projections apart.
        stack, names = value.mT if release.architecture == "llama4" else value, name.split("_")[:-1]
        layers = [
            pack(f"{path}.{index}.{own}_proj", matrix)
            for index, expert in enumerate(stack)
            for own, matrix in zip(names, expert.chunk(len(names)), strict=True)
        ]
        decoded = torch.cat([matrix for _, matrix in layers]).view(stack.shape)
        return {
            key: each for tensors, _ in layers for key, each in tensors.items()
        }, decoded if stack is value else decoded.mT
    if name != "weight" or value.ndim == 1 or not packer_for(path):
        return {key: value}, value
    if value.ndim == 2:
        return pack(path, value)
    tensors, matrices = zip(*(pack(path, expert) for expert in value), strict=True)
    return {key: torch.stack([each[key] for each in tensors]) for key in tensors[0]}, torch.stack(matrices)


def _quantize_by_head(stored, twin, path, heads):
    """MiMo's full attention: each head's 192 rows of K and 128 of V are one FP8 matrix, which is then cut in two."""
    layers = [packers.fp8(192 + 128, twin[f"{path}.k_proj.weight"].shape[1], 0.04) for _ in range(heads)]
    for name, rows, blocks in [("k_proj", slice(192), slice(2)), ("v_proj", slice(192, None), slice(2, None))]:
        twin[f"{path}.{name}.weight"] = torch.cat([matrix[rows] for _, matrix in layers])
        for suffix, own in [("weight", rows), ("weight_scale_inv", blocks)]:
            stored[f"{path}.{name}.{suffix}"] = torch.cat([tensors[suffix][own] for tensors, _ in layers])


def _save(folder, tensors, fields):
    folder.mkdir()
    save_file({key: each.contiguous().clone() for key, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields))


def released(name):
    """The folder of the checkpoint that `RELEASES[name]` describes."""
    require("transformers>=5.27")
    return _released(name)


@functools.cache
def _released(name):
    release, folder = RELEASES[name], Path(scratch(), name)
    fields = copy.deepcopy(ARCHITECTURES[release.architecture])
    twin_fields = copy.deepcopy(fields) | {
        "model_type": _BUILTIN_TYPES.get(fields["model_type"], fields["model_type"])
    }
    stored, twin = {}, _unquantized(twin_fields)
    for key, value in twin.items():
        tensors, twin[key] = _quantized(release, key, value)
        stored |= tensors
        if release.modelopt_file and (
            projection := re.fullmatch(r"(.*(?:language_model|^model|^backbone).*\.([kv])_proj)\.weight", key)
        ):
            stored[f"{projection[1]}.{projection[2]}_scale"] = torch.rand(
                ()
            )  # For the KV cache, on 16-bit layers too.
    if release.architecture == "mimo_v2_flash":
        _quantize_by_head(stored, twin, "model.layers.0.self_attn", fields["num_key_value_heads"])
    assert release.key in stored

    if release.settings:  # Moonshot has them in the text model's config.
        is_nested = release.architecture == "kimi_k25" and not release.modelopt_file
        (fields["text_config"] if is_nested else fields)["quantization_config"] = release.settings
    _save(folder, stored, fields)
    _save(
        folder / "twin",
        {key: each.float() if each.is_floating_point() else each for key, each in twin.items()},
        twin_fields,
    )
    if release.modelopt_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(release.modelopt_file))
    for named in fields.get("auto_map", {}).values():
        (folder / f"{named.partition('.')[0]}.py").write_text(
            'raise RuntimeError("The built-in class is to be used.")\n'
        )
    return str(folder)
