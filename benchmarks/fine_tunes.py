"""Real fine-tunes of SmolLM2-135M on bases in several formats, for `merge_quality`. Each is made once, in a folder.

The text is Python's own documentation in capitals, so that there is something to learn and nothing to download.
"""

import functools
import pydoc_data.topics
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf

import quantshard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = (15, 120)
BASES = ("bf16", "nf4", "fp8", "int4", "nvfp4", "mxfp4")
_PRESETS = {"fp8": "FP8_DYNAMIC", "int4": "W4A16", "nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16"}
"""compressed-tensors' names for the stored formats. NF4 is quantized while loading."""
_LENGTH, _HELD_OUT = 128, 32


@functools.cache
def rows() -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of tokens to train on, and others that are held out."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).upper().split())
    tokens = tf.AutoTokenizer.from_pretrained(MODEL)(text[:200_000], return_tensors="pt").input_ids[0]
    cut = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    shuffled = cut[torch.randperm(len(cut), generator=torch.Generator().manual_seed(0))]
    return shuffled[_HELD_OUT:], shuffled[:_HELD_OUT]


def save_quantized(model: Any, base: str, folder: Path) -> None:
    """Round a 16-bit model to the nearest values of a stored format, with compressed-tensors, and save it."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(_PRESETS[base], ["Linear"])
    scheme.input_activations, weights = None, scheme.weights
    if base == "int4":
        weights.group_size = 32  # The usual 128 does not divide this model's width.
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        groups, global_scale = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1)), None
        if hasattr(layer, "weight_global_scale"):
            global_scale = layer.weight_global_scale.data.copy_(generate_gparam(groups.min(), groups.max()))
        layer.weight_scale.data.copy_(calculate_qparams(groups.amin(2), groups.amax(2), weights, global_scale)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def checkpoint(base: str, scratch: Path) -> str:
    """The folder or hub name that a user would load, and give to `merge`."""
    if base in _PRESETS and not (scratch / base).exists():
        save_quantized(tf.AutoModelForCausalLM.from_pretrained(MODEL), base, scratch / base)
    return str(scratch / base) if base in _PRESETS else MODEL


def load(base: str, source: str | Path) -> Any:
    """The model as stock transformers loads it for training, in bfloat16."""
    options = {}
    if base == "nf4":
        options["quantization_config"] = tf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    elif base in _PRESETS:
        options["quantization_config"] = tf.CompressedTensorsConfig(dequantize=True)
    return tf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **options)


def adapter(base: str, steps: int, scratch: Path) -> Path:
    """The folder of a LoRA of rank 16 on all linear layers, after this many steps on one row each."""
    if not (folder := scratch / f"{base}-{steps}").exists():
        quantshard.apply_patches()
        model = load(base, checkpoint(base, scratch))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)
        for step, row in enumerate(rows()[0][: max(STEPS)], 1):
            model(input_ids=row[None], labels=row[None]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in STEPS:
                model.save_pretrained(scratch / f"{base}-{step}")
        quantshard.remove_patches()
    return folder
