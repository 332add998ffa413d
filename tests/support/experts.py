"""Tiny mixtures of experts, their 16-bit twins, and adapters for their experts."""

import functools
import shutil
from pathlib import Path

import torch
import transformers as tf

from tests.support import jobs
from tests.support.checkpoints import checkpoint
from tests.support.formats import published
from tests.support.ranks import require, scratch

KINDS = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
OPT_IN = {"quantize_experts": True}


def source(name, kind, experts=None):
    """The folder of a model with experts. For "nf4" and "eetq" it has 16-bit weights, quantized while loading."""
    require("transformers>=5", *(["bitsandbytes"] if name == "nf4" else []))
    return _for_nf4(f"small_{kind}") if name == "nf4" else published(name, f"small_{kind}", experts)


@functools.cache
def _for_nf4(kind):
    folder = shutil.copytree(checkpoint(kind), Path(scratch(), "nf4"))
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in model.model.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim == 3 or (type(module) is torch.nn.Linear and weight.ndim == 2):
                weight.data = through_nf4(weight.data.to(jobs.DEVICE)).cpu()
    model.save_pretrained(folder / "decoded")
    return str(folder)


def patches_for(path):
    return OPT_IN if Path(path).name in ("nf4", "eetq") else {}


def load(path, dtype="float32", **options):
    return jobs.load(path, dtype=dtype, storage="uint8", **options)


def twin(path, dtype="float32", **options):
    """The unquantized model whose weights are the checkpoint's decoded values."""
    folder = Path(path, "decoded" if Path(path).name == "nf4" else "twin")
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), **options).to(jobs.DEVICE)


def targets(model):
    """The LoRA options that users most often give to adapt this model's experts."""
    if model.config.model_type in ("gpt_oss", "llama4_text"):  # peft maps no module names to these stacks.
        return {"target_modules": ["v_proj"], "target_parameters": STACKS}
    return {"target_modules": "all-linear"}


def adapted(model, dtype="float32", **options):
    return jobs.add_lora(model, dtype, **{"r": 3, "lora_alpha": 2, **(options or targets(model))})


def through_nf4(values, **settings):
    """Quantized and decoded as one row: with AVX-512, bitsandbytes decodes rows that end inside a block wrongly."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(values.reshape(1, -1), quant_type="nf4", **settings)).view(values.shape)
