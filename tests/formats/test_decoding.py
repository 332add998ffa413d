"""Decoded weights have the bits that an independent decoder gives, in plain torch and in the fused kernel."""

import functools
import hashlib
import subprocess
import sys

import pytest
import torch

from quantshard.distributed.shard import as_bytes
from quantshard.formats import eetq, format_for
from quantshard.formats.base import Site
from tests.support import oracles, packers
from tests.support.cases import cases
from tests.support.ranks import ROOT

SHAPE = 576, 384
"""DeepSeek's 576 rows end in half a block."""
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@functools.cache
def layer(name, shape=SHAPE):
    torch.manual_seed(0)
    config, packer = packers.VARIANTS[name]
    tensors, matrix = packer(*shape, 0.02)
    packing = format_for(config).layout(Site(["layer"], *shape, config), tensors)
    return packing, packing.join(tensors), tensors, matrix


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert as_bytes(actual.cpu()).equal(as_bytes(expected.cpu()))


def variants_of(*methods):
    return [name for name, (config, _) in packers.VARIANTS.items() if config["quant_method"] in methods]


@pytest.fixture(scope="module")
def gptqmodel(tmp_path_factory):
    layers = {name: (packers.VARIANTS[name][0], layer(name)[2]) for name in variants_of("awq", "gptq")}
    return oracles.from_makers("decode_with_gptqmodel", layers, tmp_path_factory.mktemp("oracle"))


@pytest.fixture(scope="module")
def modelopt(tmp_path_factory):
    layers = {name: (packers.VARIANTS[name][0], layer(name)[2]) for name in variants_of("modelopt")}
    return oracles.from_makers("decode_with_modelopt", layers, tmp_path_factory.mktemp("oracle"))


# gptqmodel takes ten seconds to import.
@cases("name", fast=variants_of("fp8", "compressed-tensors", "mxfp4"), slow=variants_of("awq", "gptq"))
def test_a_weight_decodes_as_the_oracle_has_it(name, request):
    config, (packing, data, tensors, _) = packers.VARIANTS[name][0], layer(name)
    decoders = {"fp8": oracles.from_ml_dtypes, "compressed-tensors": oracles.from_compressed_tensors}
    decode = {**decoders, "mxfp4": oracles.from_transformers_mxfp4}.get(config["quant_method"])
    expected = decode(config, tensors) if decode else request.getfixturevalue("gptqmodel")[name]
    for dtype in DTYPES:
        assert_same_bits(packing.dequantize(data, dtype), expected.to(dtype))


@cases("name", fast=[], slow=variants_of("modelopt", "mxfp8", "fbgemm_fp8"))
def test_a_weight_decodes_as_modelopt_or_transformers_has_it(name, request):
    config, (packing, data, tensors, _) = packers.VARIANTS[name][0], layer(name)
    is_modelopt = config["quant_method"] == "modelopt"
    expected = request.getfixturevalue("modelopt")[name] if is_modelopt else oracles.from_transformers_fp8(tensors)
    assert packing.dequantize(data, torch.float32).equal(expected)  # ModelOpt's table has no negative zero.


def shapes_for(name):
    """The second has sizes as odd as the format allows. transformers' FP8 decoder gets 192 rows wrong."""
    is_any = name.startswith(("gptq", "fp8", "float8", "int"))
    return [SHAPE, (67, 101) if is_any else (8, 192) if name.startswith(("eetq", "mx")) else (24, 48), (192, 128)]


@pytest.mark.parametrize("name", packers.VARIANTS)
def test_a_weight_decodes_to_the_tests_twin_and_splits_into_its_tensors(name):
    for shape in shapes_for(name):
        packing, data, tensors, matrix = layer(name, shape)
        assert_same_bits(packing.dequantize(data, torch.float32), matrix.float())
        assert packing.split(data).keys() == tensors.keys()
        for suffix, part in packing.split(data).items():
            assert_same_bits(part, tensors[suffix])


@pytest.mark.gpu
@pytest.mark.parametrize("name", packers.VARIANTS)
def test_the_kernel_gives_the_same_bits(name):
    for shape, dtype in [*zip(shapes_for(name), DTYPES, strict=True)]:
        packing, data, _, matrix = layer(name, shape)
        stored = matrix.T if packing.coding.transposed else matrix
        assert_same_bits(packing.coding.kernel(data.cuda(), dtype), stored.to(dtype))
        assert_same_bits(packing.coding.in_torch(data.cuda(), dtype), stored.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["awq", "fp8-bfloat16", "int4"])
def test_the_kernel_for_a_gpu_without_bfloat16_gives_the_same_bits(name):
    packing, data, _, matrix = layer.__wrapped__(name)
    packing.coding.kernel.launcher()._constants["HAS_BF16"] = False
    for dtype in DTYPES[:2]:
        assert_same_bits(packing.dequantize(data.cuda(), dtype), matrix.to(dtype))


@pytest.mark.gpu
def test_decoding_is_one_kernel():
    packing, data, _, _ = layer("gptq")
    packing.dequantize(data := data.cuda(), torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        packing.dequantize(data, torch.bfloat16)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["_decode"]


@pytest.mark.gpu
def test_without_triton_a_gpu_decodes_in_torch_and_says_so():
    script = """if True:
        import sys, torch
        from tests.formats.test_decoding import layer
        sys.modules["triton"] = None
        packing, data, _, matrix = layer("awq")
        assert packing.dequantize(data.cuda(), torch.half).cpu().equal(matrix)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "decoded in plain torch" in result.stderr) == (0, True), result.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_e4m3_code_and_e8m0_scale(device):
    config, every = packers.VARIANTS["fp8-e8m0-bytes"][0], torch.arange(256, dtype=torch.uint8)
    tensors = {"weight": every.repeat(256, 1).view(packers.E4M3), "weight_scale_inv": every[:, None].repeat(1, 8)}
    packing = format_for(config).layout(Site(["layer"], 256, 256, config), tensors)
    decoded = packing.dequantize(packing.join(tensors).to(device), torch.float32).cpu()
    torch.testing.assert_close(decoded, oracles.from_ml_dtypes(config, tensors), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_eetq_quantizes_by_its_formula(dtype, device):
    torch.manual_seed(0)
    matrix = torch.randn(128, 320)
    matrix[0] = 0
    matrix[1, :6] = torch.tensor([128, 0.5, -0.5, 2.5, -128, 0.49999997])
    codes, scales = eetq.quantize(matrix.to(device, dtype))
    expected, _ = packers.eetq_from(matrix.to(dtype))
    assert_same_bits(codes, as_bytes(expected["weight"]))
    assert_same_bits(scales, expected["weight_scales"])


def test_the_order_of_a_packed_weights_bytes_stays():
    """A script may have saved shards of it through torch.distributed.checkpoint."""
    layouts = [[(part.suffix, part.start) for part in layer(name)[0].parts] for name in packers.VARIANTS]
    del layouts[list(packers.VARIANTS).index("mxfp4") + 1 :]  # The released ones.
    assert layouts.pop() == [("blocks", 0), ("scales", 110592)]
    assert hashlib.sha1(repr(layouts).encode()).hexdigest() == "30f6710a6f4756ac2e46063bc63dde04c52759c4", layouts
