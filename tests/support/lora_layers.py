"""Single quantized layers with peft's LoRA, for tests in this process."""

import contextlib

import peft
import pytest
import torch
from torch import nn

from peft_ext.fused_lora import PATCH
from quantshard.formats import Site, format_for
from quantshard.nn import PackedLinear, QuantizedWeight
from quantshard.patching import patcher, requirements
from tests.support import packers

OUTPUTS, INPUTS = 192, 256
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BITSANDBYTES = {"nf4": ("nf4", False), "nf4-double": ("nf4", True), "fp4": ("fp4", False)}


@contextlib.contextmanager
def fused():
    """The patch's hooks, alone."""
    installed = patcher.install(hook for hook in PATCH.hooks if not hook.when or requirements.is_installed(hook.when))
    try:
        yield
    finally:
        patcher.uninstall(installed)


@contextlib.contextmanager
def dequantized():
    """A list that gets a layer each time that quantshard dequantizes its weight."""
    layers, dequantize = [], QuantizedWeight.dequantize

    def record(weight, *args):
        layers.append(weight.module)
        return dequantize(weight, *args)

    with patcher.overriding(QuantizedWeight, dequantize=record):
        yield layers


def quantized(kind, device, dtype=torch.float32, bias=False, shape=(OUTPUTS, INPUTS), **options):
    """A frozen layer in a format of bitsandbytes or of `packers.VARIANTS`, and its matrix in float32."""
    linear = nn.Linear(*shape[::-1], bias=bias, dtype=dtype).requires_grad_(False)
    if kind not in BITSANDBYTES:
        config, packer = packers.VARIANTS[kind]
        tensors, matrix = packer(*shape, 0.04)
        packing = format_for(config).layout(Site(["layer"], *shape, config), tensors)
        layer = PackedLinear(linear.to(device), packing)
        layer.weight = packing.new_weight(packing.join(tensors).to(device))
        return layer, matrix.float().to(device)
    bnb = pytest.importorskip("bitsandbytes")
    quant_type, double = BITSANDBYTES[kind]
    options = {"compute_dtype": dtype, "quant_type": quant_type, "compress_statistics": double, **options}
    layer = bnb.nn.Linear4bit(*shape[::-1], bias=bias, **options).to(dtype).to(device).requires_grad_(False)
    layer.support_avx512bf16_for_cpu = False
    state = layer.weight.quant_state
    with patcher.overriding(state, dtype=torch.float32):
        return layer, bnb.functional.dequantize_4bit(layer.weight.data, state)


def adapted(layers, dtype=torch.float32, **settings):
    """A peft model of these layers in a row. The adapter's update is about a tenth of their output."""
    model = nn.Sequential(*layers)
    model.is_loaded_in_4bit = not isinstance(layers[0], PackedLinear)
    targets = [str(index) for index, layer in enumerate(layers) if isinstance(layer, nn.Linear)]
    settings = {"r": 8, "lora_alpha": 16, "target_modules": targets, **settings}
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.to(dtype)
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
    return model.train()


def lora_layers(model):
    return [each for each in model.modules() if hasattr(each, "lora_A")]


def gradients(model):
    """The gradients of the trained parameters, which are cleared."""
    found = [each.grad for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    return found
