"""No report is known for these: wrong values from bitsandbytes on the CPU."""

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs
from tests.support.ranks import UNFUSED, each_way, ranks, require, shows_fault

bnb = pytest.importorskip("bitsandbytes")


def errors_of_a_layer(inputs):
    """The largest errors of the output and of the input's gradient. Rows differ in size, so a wrong scale shows."""
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(inputs, 8, False, torch.float32, compress_statistics=False, quant_type="nf4")
    weight = torch.randn(8, inputs) * torch.arange(1.0, 9.0)[:, None]
    layer.weight.data = weight.clone()
    identity = torch.eye(inputs, requires_grad=True)
    output = layer.to("cpu")(identity)
    output.sum().backward()
    decoded = bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(weight.view(1, -1), quant_type="nf4"))
    decoded = decoded.view(8, inputs)
    return [(a - b).abs().max().item() for a, b in ((output, decoded.T), (identity.grad, decoded.sum(0)))]


@parameterized.expand(each_way())
def test_4bit_rows_that_end_inside_a_block(way):
    require("bitsandbytes>=0.49")
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("only the AVX-512 kernel has the fault")
    for errors in ranks(way).run(errors_of_a_layer, 160, patches=UNFUSED):
        assert min(errors) > 1 if shows_fault(way, "cpu_partial_blocks") else max(errors) < 1e-4


def after_an_evaluation():
    """Whether the input's gradient, and what a save would write, are as they were before it."""
    torch.manual_seed(0)
    modules = bnb.nn.modules
    for_tests, modules.has_avx512bf16 = modules.has_avx512bf16, bnb.functional.has_avx512bf16
    layer = bnb.nn.Linear4bit(128, 64, False, torch.float32, compress_statistics=False, quant_type="nf4").to("cpu")
    modules.has_avx512bf16 = for_tests
    inputs = torch.randn(2, 128, requires_grad=True)

    def gradient_and_scales():
        (gradient,) = torch.autograd.grad(layer.train()(inputs).sum() + inputs.sum(), inputs)
        return gradient, layer.state_dict()["weight.absmax"].flatten()

    before = gradient_and_scales()
    layer.eval()(inputs.detach())
    return list(map(torch.equal, before, gradient_and_scales()))


@parameterized.expand(each_way())
def test_a_layer_trains_and_saves_after_an_evaluation(way):
    require("bitsandbytes>=0.49")
    if not bnb.functional.has_avx512bf16():
        pytest.skip("only this CPU's kernel has the fault")
    assert ranks(way).run(after_an_evaluation) == [[not shows_fault(way, "cpu_restore_layout")] * 2] * 2


def scales_before_and_after_a_move():
    layer = bnb.nn.Linear8bitLt(64, 8, bias=False, has_fp16_weights=False).to("cpu")
    return layer.weight.SCB.tolist(), layer.to(jobs.DEVICE).weight.SCB.tolist()


@parameterized.expand(each_way())
def test_an_8bit_weight_is_quantized_once(way):
    if bnb.__version__.startswith("0.47") and not torch.cuda.is_available():
        pytest.skip("this release has the fault only for a move to a GPU")
    for before, after in ranks(way).run(scales_before_and_after_a_move):
        assert after == ([127] * 8 if shows_fault(way, "quantize_8bit_once") else before)
