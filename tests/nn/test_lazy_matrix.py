"""A packed layer's `weight` attribute answers as its matrix, and never as the packed bytes."""

import copy
import functools
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from torch import nn

from quantshard import UnsupportedSetupError
from quantshard.formats import Site, format_for
from quantshard.nn import PackedLinear
from tests.support import engines, formats, fsdp, jobs, merging, packers, trainers, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import ranks, require, require_engine, scratch

OUTPUTS, INPUTS = 96, 128
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layer_and_matrix(name="gptq", device="cpu"):
    torch.manual_seed(0)
    config, packer = packers.VARIANTS[name]
    tensors, matrix = packer(OUTPUTS, INPUTS, 0.1)
    packing = format_for(config).layout(Site(["layer"], OUTPUTS, INPUTS, config), tensors)
    layer = PackedLinear(nn.Linear(INPUTS, OUTPUTS, bias=False), packing)
    layer.weight = packing.new_weight(packing.join(tensors).to(device))
    return layer, matrix.float().to(device)


class OwnKernel(torch.autograd.Function):
    """As Mamba's kernels and TRL's chunked loss use a weight."""

    @staticmethod
    def forward(ctx, input, weight):
        ctx.save_for_backward(weight)
        return torch.cat([input @ weight[start : start + 32].to(input.dtype).t() for start in (0, 32, 64)], -1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0], None


USES = {
    "linear": lambda x, weight: nn.functional.linear(x, weight),
    "matmul": lambda x, weight: x @ weight.T,
    "from the left": lambda x, weight: (weight @ x.t()).t(),
    "einsum": lambda x, weight: torch.einsum("ti,oi->to", x, weight),
    "rows": lambda x, weight: x @ weight[torch.tensor([3, 1])].transpose(0, 1),
    "elementwise": lambda x, weight: (x[:, None] * weight.detach()).sum(-1),
    "data": lambda x, weight: x @ weight.data.double().float().mT,
    "autograd function": OwnKernel.apply,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use", USES)
def test_a_product_and_its_gradient_are_those_of_the_matrix(use, device):
    for name in ("gptq", "fp8"):
        layer, matrix = layer_and_matrix(name, device)
        input = torch.randn(5, INPUTS, device=device, requires_grad=True)
        actual, expected = USES[use](input, layer.weight), USES[use](input, matrix)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), input) for each in (actual, expected)))


def test_a_product_takes_the_dtype_of_the_activations():
    layer, matrix = layer_and_matrix()
    input = torch.randn(5, INPUTS, dtype=torch.bfloat16)
    torch.testing.assert_close(input @ layer.weight.T, input @ matrix.bfloat16().T)
    batched = torch.bmm(nn.Parameter(input[None]), layer.weight.T[None])
    torch.testing.assert_close(batched[0], input @ matrix.bfloat16().T)


def test_it_describes_the_matrix_while_the_parameter_stays_packed():
    layer, _ = layer_and_matrix()
    assert (layer.weight.shape, layer.weight.dtype) == ((OUTPUTS, INPUTS), torch.float32)
    assert layer.get_parameter("weight").shape == (OUTPUTS, INPUTS)
    (before,) = layer.parameters()
    layer.weight.requires_grad = False
    assert not layer.weight.requires_grad_(False).requires_grad
    layer.weight = layer.weight  # peft does this when it unloads an adapter.
    assert list(map(id, layer.parameters())) == [id(before)] and before.dtype == torch.uint8


def test_raw_memory_is_the_decoded_matrix():
    import ctypes

    layer, matrix = layer_and_matrix()
    weight, address = layer.weight, layer.weight.data_ptr()
    others = [torch.ones_like(matrix) for _ in range(8)]  # They would get its memory if that were freed.
    assert address not in [*map(torch.Tensor.data_ptr, others), layer_and_matrix()[0].weight.data_ptr()]
    assert ctypes.string_at(address, matrix.nbytes) == matrix.contiguous().numpy().tobytes()
    for other in (torch.tensor(weight.numpy()), torch.from_dlpack(weight), copy.deepcopy(weight)):
        assert other.equal(matrix)
    assert pickle.loads(pickle.dumps(weight)).equal(matrix) and weight.tolist() == matrix.tolist()


def test_memory_that_cannot_be_given_is_a_clear_error():
    import numpy

    weight = layer_and_matrix()[0].weight
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(weight)
    for array in (weight.numpy(), numpy.asarray(weight)):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0


def test_integer_inputs_are_an_error_as_for_any_linear_layer():
    layer, input = layer_and_matrix()[0], torch.ones(1, INPUTS, dtype=torch.long)
    with pytest.raises(TypeError, match=r"torch\.int64"):
        layer(input)
    with pytest.raises(RuntimeError, match="dtype"):
        input @ layer.weight.T


WRITES = {
    "in place": lambda weight: weight.add_(1),
    "through data": lambda weight: weight.data.zero_(),
    "through a transpose": lambda weight: weight.T.mul_(2),
    "through a slice": lambda weight: weight.data[:4].copy_(torch.ones(4, INPUTS)),
    "an item": lambda weight: weight.__setitem__(0, 1),
    "new data": lambda weight: setattr(weight, "data", torch.zeros(OUTPUTS, INPUTS)),
    "unfreezing": lambda weight: setattr(weight, "requires_grad", True),
    "unfreezing by its method": lambda weight: weight.requires_grad_(),
    "a new trainable parameter": lambda weight: nn.Parameter(weight.data),
    "out": lambda weight: torch.neg(torch.ones(OUTPUTS, INPUTS), out=weight),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused(write):
    with pytest.raises(UnsupportedSetupError, match="stays packed in GPTQ, and cannot be changed"):
        WRITES[write](layer_and_matrix()[0].weight)


def test_a_matrix_cannot_take_the_place_of_the_packed_bytes():
    layer, matrix = layer_and_matrix()
    with pytest.raises(UnsupportedSetupError, match="cannot be changed"):
        layer.weight = nn.Parameter(matrix)


def test_a_copy_can_be_changed():
    layer, matrix = layer_and_matrix()
    assert layer.weight.clone().add_(1).equal(matrix + 1) and layer.weight.equal(matrix)
    with torch.inference_mode():
        assert layer.weight.to(torch.bfloat16).mul_(2).equal(2 * matrix.bfloat16())
    assert f"{layer.weight[0, 0]:.3f}" == f"{matrix[0, 0]:.3f}"


@functools.cache
def with_quantized_head():
    """GPTQ with `lm_head: true`, and its twin."""
    torch.manual_seed(0)
    parts, matrix = packers.VARIANTS["gptq"][1](101, 64, 0.1)

    def quantize_head(tensors):
        del tensors["lm_head.weight"]
        tensors |= {f"lm_head.{suffix}": part for suffix, part in parts.items()}

    path = formats.edited(formats.published("gptq", "plain"), quantize_head, lm_head=True)
    twin = formats.load_file(f"{path}/twin/model.safetensors") | {"lm_head.weight": matrix.float()}
    formats._save(twin, f"{path}/twin")
    return path


def train_with_trl(path, folder, engine):
    import trl
    from datasets import Dataset

    args = trainers.arguments(
        engine, folder, trl.SFTConfig, learning_rate=0.003, gradient_checkpointing=engine != "fsdp1"
    )
    model = jobs.load(path)
    assert (type(model.lm_head).__name__ == "PackedLinear") == bool(engine)
    torch.manual_seed(0)
    options = {"processing_class": trainers.tokenizer(), "peft_config": peft.LoraConfig(r=4, task_type="CAUSAL_LM")}
    trainer = trl.SFTTrainer(model, args, train_dataset=Dataset.from_list([{"text": "5 6 7 8 9 10"}] * 8), **options)
    trainer.train()
    trainers.assert_engine(trainer, engine)
    return trainers.losses(trainer)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", pytest.param("fsdp1", marks=pytest.mark.rest)])
def test_trls_default_loss_trains_on_a_quantized_head(engine):
    """https://github.com/huggingface/trl/issues/5873"""
    pytest.importorskip("trl")
    require_engine(engine)
    sharded, twins = (ranks().run(train_with_trl, with_quantized_head(), scratch(), each) for each in (engine, None))
    assert_trains_alike(zip(sharded, twins, strict=True), exact=False)


def read_the_head(path, engine):
    import deepspeed
    from torch.distributed.tensor import DTensor

    twin = jobs.load(f"{path}/twin", bits=None)
    with engines.under(engine, "bfloat16") as take:
        take(jobs.add_lora(model := jobs.load(path)))
    with pytest.raises(RuntimeError, match="Gather it as you would a 16-bit weight"):
        model.lm_head.weight.sum()
    if engine == "fsdp2":
        assert isinstance(model.lm_head.weight, DTensor)
        return model.lm_head.weight.full_tensor().cpu().equal(twin.lm_head.weight)
    with deepspeed.zero.GatheredParameters([weight := model.lm_head.weight]):
        return weight.cpu().equal(twin.lm_head.weight)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_under_an_engine_it_is_gathered_like_a_16_bit_weight(engine):
    require_engine("zero3")
    require_engine(engine)
    assert ranks().run(read_the_head, with_quantized_head(), engine) == [True, True]


def gradient_through_deepspeeds_linear(path):
    """ZeRO-3 replaces `functional.linear` with a function that gathers the weight again for backward."""
    import deepspeed

    matrix = jobs.load(f"{path}/twin", bits=None).lm_head.weight.detach().to(jobs.DEVICE)
    with engines.under("zero3", "bfloat16") as take:
        take(jobs.add_lora(model := jobs.load(path)))
        input = torch.ones(1, 64, dtype=torch.bfloat16, device=jobs.DEVICE, requires_grad=True)
        with deepspeed.zero.GatheredParameters([model.lm_head.weight]):
            output = deepspeed.runtime.zero.linear.zero3_linear_wrap(input, model.lm_head.weight)
        output.backward(gradient := torch.ones_like(output))
    torch.testing.assert_close(input.grad, gradient @ matrix)


def test_zero3s_own_linear_gives_the_gradient():
    require_engine("zero3")
    ranks().run(gradient_through_deepspeeds_linear, with_quantized_head())


def train_tokens(path):
    return fsdp.train_both(lambda: jobs.add_lora(jobs.load(path), trainable_token_indices={"lm_head": [3, 4]}), 2)


def test_trainable_tokens_train_on_a_quantized_head():
    require_engine("fsdp2")
    assert_trains_alike(ranks().run(train_tokens, with_quantized_head()), exact=False)


def save_a_lora_on_the_head(path, engine, folder):
    with engines.under(engine, "bfloat16") as take:
        take(model := jobs.add_lora(jobs.load(path), target_modules=["lm_head"], task_type="CAUSAL_LM"))
        model.save_pretrained(folder)


@cases("engine", fast=["zero3"], slow=["fsdp2", "fsdp1"])
def test_an_adapter_on_a_quantized_head_has_no_packed_bytes(engine):
    require_engine(engine)
    ranks().run(save_a_lora_on_the_head, path := with_quantized_head(), engine, adapter := scratch())
    assert all(".lora_" in key for key in formats.load_file(f"{adapter}/adapter_model.safetensors"))
    expected = merging.by_peft(f"{path}/twin", adapter)
    assert merging.tensors_in(merging.merged_like_peft(path, adapter))["lm_head.weight"].equal(expected.lm_head.weight)
    packed = {"base_model.model.lm_head.base_layer.weight": torch.ones(4000, dtype=torch.uint8)}  # As 0.1.0 saved it.
    merging.edit_tensors(adapter, lambda tensors: tensors | packed)
    assert merging.tensors_in(merging.merged_like_peft(path, adapter))["lm_head.weight"].equal(expected.lm_head.weight)


def test_a_layer_whose_bytes_were_cast_refuses_to_run():
    layer = layer_and_matrix()[0].type(torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"was cast to torch\.bfloat16"):
        layer(torch.ones(1, INPUTS))


def train(path, engine, auto, targets):
    def build():
        return jobs.add_lora(jobs.load(path, auto=auto), target_modules=targets)

    return zero3.train_both(build) if engine == "zero3" else fsdp.train_both(build, 2)


def in_fp8(model, layers):
    """A checkpoint of the model with these layers in FP8, and its twin."""
    model.bfloat16().save_pretrained(path := Path(scratch()))
    model.save_pretrained(path / "twin")
    stored, twin = (formats.load_file(folder / "model.safetensors") for folder in (path, path / "twin"))
    for key in [key for key in stored if key.removesuffix(".weight").endswith(layers)]:
        parts, twin[key] = packers.VARIANTS["fp8"][1](*stored[key].shape, 0.1)
        stored |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    formats._save({key: value.float() for key, value in twin.items()}, path / "twin")
    formats._save(stored, path)
    formats.configure(path, packers.VARIANTS["fp8"][0])
    return str(path)


def test_t5_casts_its_activations_to_the_dtype_of_a_packed_weight():
    require("transformers>=5", "deepspeed")
    path = in_fp8(tf.T5ForConditionalGeneration.from_pretrained(checkpoint("t5")), ".wo")
    for losses, twins in ranks().run(train, path, "zero3", "AutoModelForSeq2SeqLM", ["q"]):
        assert losses == pytest.approx(twins, abs=0.03)


@pytest.mark.parametrize("engine", ["zero3", pytest.param("fsdp2", marks=pytest.mark.rest)])
def test_mamba_multiplies_by_packed_weights_itself(engine):
    """https://github.com/axolotl-ai-cloud/axolotl/issues/3951"""
    require("transformers>=5")
    require_engine(engine)
    torch.manual_seed(0)
    path = in_fp8(tf.MambaForCausalLM(tf.MambaConfig(vocab_size=101, hidden_size=32, num_hidden_layers=2)), "_proj")
    assert_trains_alike(ranks().run(train, path, engine, "AutoModelForCausalLM", ["in_proj"]), exact=False)
