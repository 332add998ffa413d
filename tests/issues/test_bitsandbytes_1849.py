"""https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1849: fused experts stay in 16 bits."""

import itertools
import logging
import os
import warnings

import pytest
import torch
from parameterized import parameterized

from tests.support import fsdp, jobs, memory, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.experts import through_nf4
from tests.support.ranks import WAYS, each_way, needed, ranks, require, scratch, shows_fault

OPT_IN = {"quantize_experts": True}


def count_expert_warnings(path):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jobs.load(path)
    logging.getLogger("transformers").removeHandler(handler)
    return sum("fused experts" in message for message in messages + [str(warning.message) for warning in caught])


@parameterized.expand(each_way())
def test_a_load_that_stays_mostly_16_bit_warns(way):
    expected = needed("warn_unquantized_experts") and not shows_fault(way, "warn_unquantized_experts")
    assert ranks(way).run(count_expert_warnings, checkpoint("mixtral"))[0] == expected
    assert ranks(way).run(count_expert_warnings, checkpoint()) == [0] * 2


@parameterized.expand(each_way())
def test_a_load_that_quantizes_the_experts_does_not_warn(way):
    if shows_fault(way, "quantize_experts"):
        pytest.skip("needs the option")
    assert ranks(way).run(count_expert_warnings, checkpoint("mixtral"), patches=OPT_IN) == [0] * 2


def fraction_of_16_bit_size(path):
    size = memory.model_bytes(jobs.load(path, bits=None))
    return memory.model_bytes(jobs.load(path)) / size


@parameterized.expand(each_way())
def test_experts_are_quantized(way):
    for size in ranks(way).run(fraction_of_16_bit_size, checkpoint("mixtral"), patches=OPT_IN):
        assert size > 0.9 if shows_fault(way, "quantize_experts") else size < 0.35


def reference_step(path, engine, double, dtype):
    """Loss and LoRA gradients of a model with 16-bit experts that were quantized and dequantized."""
    model = jobs.load(path, double=double, dtype=dtype, skip=["lm_head", "experts", ".*experts"])
    experts = [parameter for parameter in model.parameters() if parameter.ndim == 3]
    assert len(experts) == 8
    for parameter in experts:
        parameter.data = through_nf4(parameter.data, compress_statistics=double)
    model = jobs.add_lora(model, dtype)
    if engine == "zero3":
        zero3.cast_as_configured(model, dtype)
    loss = jobs.loss_of(model)
    loss.backward()
    return loss.item(), [parameter.grad.float() for parameter in jobs.trainable(model)]


def step(path, engine, double, dtype, loss_error=0):
    expected_loss, expected_gradients = reference_step(path, engine, double, dtype)
    size = memory.model_bytes(jobs.load(path, bits=None))
    before = memory.live_bytes()

    def build():
        return jobs.add_lora(jobs.load(path, double=double, dtype=dtype, storage="uint8"), dtype)

    if engine == "zero3":
        import deepspeed

        with zero3.configured(dtype=dtype) as config:
            model = zero3.initialize(build(), config)
        backward, gradient = model.backward, deepspeed.utils.safe_get_full_grad
    elif engine == "fsdp2":
        accelerator = fsdp.accelerator(2)
        model = fsdp.prepare(accelerator, build())[0]
        backward, gradient = accelerator.backward, lambda parameter: parameter.grad.full_tensor()
    else:
        model = build()
        backward, gradient = lambda loss: loss.backward(), lambda parameter: parameter.grad
    held = (memory.live_bytes() - before) / size
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        loss = jobs.loss_of(model)
    assert max(saved) < 2**16  # One expert's matrix is as large as that.
    backward(loss)
    assert abs(loss.item() - expected_loss) <= loss_error, (loss.item(), expected_loss)
    for parameter, expected in zip(jobs.trainable(model), expected_gradients, strict=True):
        # ZeRO-3's hooks change the order in which a tensor's gradients are added up.
        assert (gradient(parameter) - expected).norm() <= expected.norm() * (1e-5 if dtype == "float32" else 0.03)
    return held


@cases(
    "way, kind, engine",
    fast=each_way(("mixtral", "none"), ("qwen3_moe", "zero3")),
    among=each_way(*itertools.product(["mixtral", "qwen3_moe"], ["none", "zero3", "fsdp2"])),
)
def test_quantized_experts_train_like_their_dequantized_twin(way, kind, engine):
    require("transformers>=5", *(["deepspeed"] if engine == "zero3" else []))
    if shows_fault(way, "quantize_experts"):
        pytest.skip("the test above shows the symptom")
    # The loss is bit-equal only if each matmul has the twin's rows. A rank that is sent tokens has more.
    arguments, options = (step, checkpoint(kind), engine), {"patches": {**OPT_IN, "skip": ["expert_parallel"]}}
    ranks(way).run(*arguments, double=True, dtype="float32", **options)
    held = ranks(way).run(*arguments, double=False, dtype="bfloat16", **options)
    assert max(held) < (0.35 if engine == "none" else 0.35 / 2)
    if engine != "none":  # With expert parallelism, which is the default.
        ranks(way).run(*arguments, double=True, dtype="float32", loss_error=2e-6, patches=OPT_IN)


def save_quantized_experts(path, folder):
    import deepspeed

    with zero3.configured() as config:
        engine = deepspeed.initialize(model=jobs.load(path), config=config)[0]
    for save in (engine.save_16bit_model, engine.module.save_pretrained):
        with pytest.raises(ValueError, match="Save the adapter"):
            save(folder)
    return os.listdir(folder)


def test_a_base_with_quantized_experts_is_not_saved():
    require("transformers>=5", "deepspeed")
    if "patched" not in WAYS:
        pytest.skip("checks the runtime patches' own refusal")
    assert ranks().run(save_quantized_experts, checkpoint("mixtral"), scratch(), patches=OPT_IN) == [[], []]
