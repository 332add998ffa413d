"""Our kernel for NF4 and FP4 gives the bits of bitsandbytes' own."""

import itertools

import pytest
import torch

from quantshard.formats.bnb_4bit_decoder import Decoder4Bit, decode_into
from tests.formats.test_decoding import DTYPES, assert_same_bits

pytestmark = pytest.mark.gpu
bnb = pytest.importorskip("bitsandbytes")


def quantize(shape, dtype=torch.bfloat16, **options):
    """The first rows are subnormal, which bitsandbytes' kernel turns to zeros."""
    torch.manual_seed(0)
    matrix = torch.randn(shape, device="cuda") * torch.logspace(-40, 2, shape[0], device="cuda")[:, None]
    codes, state = bnb.functional.quantize_4bit(matrix.to(dtype), **{"quant_type": "nf4", **options})
    return codes.view(-1), state, bnb.functional.dequantize_4bit(codes, state)


@pytest.mark.parametrize(
    ("quant_type", "double", "dtype", "blocksize"),
    [*itertools.product(["nf4", "fp4"], [False, True], DTYPES, [64, 512])],
)
def test_a_whole_weight(quant_type, double, dtype, blocksize):
    options = {"quant_type": quant_type, "compress_statistics": double, "blocksize": blocksize}
    codes, state, expected = quantize((264, 1000), dtype, **options)
    assert_same_bits(Decoder4Bit(state, state.shape, len(codes), None).dequantize(codes, dtype), expected)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("start", "count"), [(0, 8), (16392, 70000), (3, 64), (8, 67)])
def test_a_part_rounded_to_the_dtype_that_it_was_quantized_from(start, count, double):
    codes, state, expected = quantize((264, 1000), compress_statistics=double)
    decode_into(values := codes.new_empty(count, dtype=torch.float32), state, codes, start, state.dtype)
    assert_same_bits(values, expected.view(-1)[start : start + count].float())


def test_it_is_one_kernel_also_with_double_quantization():
    codes, state, _ = quantize((64, 64), compress_statistics=True)
    decoder = Decoder4Bit(state, state.shape, len(codes), None)
    decoder.dequantize(codes, torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        decoder.dequantize(codes, torch.bfloat16)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["_decode_4bit"]


def test_scales_that_are_not_gathered_are_an_error_and_not_a_stray_read():
    codes, state, _ = quantize((64, 64))
    state.absmax = state.absmax[:0]
    with pytest.raises(RuntimeError, match="had not gathered its scales"):
        Decoder4Bit(state, state.shape, len(codes), None).dequantize(codes, torch.bfloat16)
