"""Against float64, the fused LoRA layer's output and gradients are no further off than those of peft's own."""

import contextlib
import itertools

import pytest
import torch

from tests.support import lora_layers, packers
from tests.support.lora_layers import BITSANDBYTES, DEVICES, INPUTS, OUTPUTS
from tests.support.ranks import require

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PRECISIONS = {  # The dtypes of the model, its adapter, its input, and autocast.
    "bfloat16": (BF16, BF16, BF16, None),
    "float16": (FP16, FP16, FP16, None),
    "float32 adapter": (BF16, FP32, BF16, None),
    "autocast": (BF16, FP32, BF16, BF16),
    "autocast after float32 norms": (BF16, FP32, FP32, BF16),
    "autocast to another dtype": (FP16, FP32, FP16, BF16),
    "float32 compute": (FP32, FP32, BF16, None),
}
OPTIONS = {
    "plain": {"r": 16, "lora_alpha": 32},
    "all": {"r": 24, "lora_dropout": 0.1, "use_rslora": True, "bias": "lora_only"},
}
NOISE = 1.03
"""Two sets of equally large rounding errors differ by up to this factor, in samples of this size."""


def errors(kind, device, precision, options):
    """For peft's layer and for the fused one: the relative errors of the output and of each gradient."""
    dtype, adapter_dtype, input_dtype, autocast = PRECISIONS[precision]
    has_all = "bias" in options
    torch.manual_seed(0)
    layer, matrix = lora_layers.quantized(kind, device, dtype, bias=has_all)
    model = lora_layers.adapted([layer], adapter_dtype, **options)
    (lora,) = lora_layers.lora_layers(model)
    input = torch.randn(4, 64, INPUTS, device=device).to(input_dtype).requires_grad_()
    gradient = torch.randn(4, 64, OUTPUTS, device=device).bfloat16()

    found, dtypes, kept = [], set(), []
    if has_all:
        lora.lora_dropout["default"].register_forward_hook(lambda *call: kept.append(call[2] != 0))
    for way in (contextlib.nullcontext, lora_layers.fused):
        torch.manual_seed(1)
        with way(), torch.autocast(device, autocast, enabled=bool(autocast)), lora_layers.dequantized() as layers:
            output = model(input)
        assert layers or way is contextlib.nullcontext
        assert (type(output.grad_fn).__name__ == "_LoraLinearBackward") == (way is lora_layers.fused)
        leaves = [input, lora.lora_A["default"].weight, lora.lora_B["default"].weight, *[layer.bias] * has_all]
        actual = [output, *torch.autograd.grad(output, leaves, gradient.to(output.dtype))]

        exact = [each.detach().double().requires_grad_() for each in leaves]
        dropped = exact[0] * kept[-1] / 0.9 if has_all else exact[0]
        product = exact[0] @ matrix.double().T + lora.scaling["default"] * dropped @ exact[1].T @ exact[2].T
        product = product + exact[3] if has_all else product
        expected = [product, *torch.autograd.grad(product, exact, gradient.double())]
        found.append([((a - b).norm() / b.norm()).item() for a, b in zip(actual, expected, strict=True)])
        dtypes.add(output.dtype)
    assert len(dtypes) == 1
    return found


def assert_as_close(stock, fused):
    assert max(stock) < 0.02
    assert all(ours <= NOISE * theirs + 1e-7 for theirs, ours in zip(stock, fused, strict=True)), (stock, fused)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*BITSANDBYTES, *packers.VARIANTS])
def test_each_format(kind, device):
    assert_as_close(*errors(kind, device, "autocast", OPTIONS["plain"]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "precision", "options"), [*itertools.product(["nf4", "fp8"], PRECISIONS, OPTIONS)])
def test_each_precision(kind, precision, options, device):
    if (kind, device) == ("nf4", "cpu") and "another" in precision:
        require("bitsandbytes>=0.49")  # Older CPU kernels round twice to bfloat16, which stock avoids here.
    assert_as_close(*errors(kind, device, precision, OPTIONS[options]))
