"""Decoding and encoding are a pair, and an error in the decoding kernel is not hidden."""

import pytest
import torch

from quantshard.formats import NotCoveredError, Site, format_for
from tests.formats.test_decoding import layer
from tests.support.ranks import require_8bit

ENCODERS = {
    "eetq": ({"quant_method": "eetq"}, 0.02),
    "nf4": ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, 0.12),
    "nested fp4": ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 0.16),
    "int8": ({"load_in_8bit": True}, 0.02),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_a_window_decodes_to_what_was_encoded(name):
    settings, error = ENCODERS[name]
    if (quant_format := format_for(settings)).has_own_layers:
        pytest.importorskip("bitsandbytes")
        require_8bit(quant_format.bits(settings))
    matrix = torch.randn(96, 192, generator=torch.Generator().manual_seed(0))
    stored = quant_format.encode(matrix, settings)
    assert quant_format.is_quantized(stored) and quant_format.stored_shape(stored, settings) == (96, 192)

    site = Site(["layer"], 96, 192, settings)
    packing = quant_format.layout(site, stored)
    window = quant_format.decode(packing, stored, range(7, 50), range(3, 130)).float()
    assert 0 < (window - matrix[7:50, 3:130]).norm() / window.norm() < error
    assert quant_format.layout(site, None).parts[0].span == packing.parts[0].span


def test_a_format_without_an_encoder_says_so():
    with pytest.raises(NotCoveredError, match="quantizing to AWQ"):
        format_for({"quant_method": "awq"}).encode(torch.zeros(8, 8), {})


@pytest.mark.gpu
def test_an_error_in_the_kernel_is_raised_and_leaves_the_kernel_on():
    from triton.compiler import CompilationError

    packing, data, _, matrix = layer.__wrapped__("awq")
    constants = packing.coding.kernel.launcher()._constants
    constants["TILE_RUNS"], before = 3, constants["TILE_RUNS"]  # Not a power of two.
    with pytest.raises(CompilationError):
        packing.dequantize(data.cuda(), torch.half)
    constants["TILE_RUNS"] = before
    assert packing.dequantize(data.cuda(), torch.half).cpu().equal(matrix)
