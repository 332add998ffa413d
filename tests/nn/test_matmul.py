"""One record and one frozen matmul serve every format, bitsandbytes included."""

import pytest
import torch
from torch import nn

from quantshard.nn import LowRankTerm, quantized_weights
from quantshard.nn.matmul import frozen_matmul
from tests.nn.test_lazy_matrix import DEVICES, INPUTS, OUTPUTS, layer_and_matrix
from tests.support.ranks import require_8bit


def bitsandbytes_layer(bits, device):
    bnb = pytest.importorskip("bitsandbytes")
    require_8bit(bits)
    options = {"quant_type": "nf4"} if bits == 4 else {"has_fp16_weights": False}
    layer = (bnb.nn.Linear4bit if bits == 4 else bnb.nn.Linear8bitLt)(INPUTS, OUTPUTS, bias=False, **options).to(
        device
    )
    if bits == 4:
        return layer, bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return layer, bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["awq", "fp8", 4, 8])
def test_the_product_and_all_gradients_are_those_of_the_updated_matrix(kind, device):
    layer, matrix = layer_and_matrix(kind, device) if isinstance(kind, str) else bitsandbytes_layer(kind, device)
    (weight,) = quantized_weights(nn.ModuleDict({"layer": layer}))
    assert (weight.key, weight.decoder.shape, weight.is_stack) == ("layer.weight", (OUTPUTS, INPUTS), False)

    shapes = (2, 5, INPUTS), (OUTPUTS, 4), (4, INPUTS)
    input, left, right = leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    actual = frozen_matmul(input, weight, transposed=True, terms=[LowRankTerm(left, right, 0.01)])
    expected = input @ (matrix + 0.01 * left @ right).T
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.square().sum(), leaves) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
