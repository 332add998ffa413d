"""When the fused LoRA layer runs, what it dequantizes and keeps, and that peft's own path serves everything else."""

import contextlib
import copy
import functools
import pickle
import weakref

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.utils.checkpoint import checkpoint

from quantshard import UnsupportedSetupError
from quantshard.nn import QuantizedWeight, reuse
from quantshard.patching import patcher
from tests.support import lora_layers
from tests.support.lora_layers import DEVICES, adapted, dequantized, fused, gradients
from tests.support.ranks import require

KINDS = ["nf4", "awq"]
WIDTH = 128


def block(kind, device="cpu", dtype=torch.float32, bias=False, **settings):
    """Three quantized layers with activations between them, and an input."""
    torch.manual_seed(0)
    first, second, third = (lora_layers.quantized(kind, device, dtype, bias, (WIDTH, WIDTH))[0] for _ in range(3))
    model = adapted([first, nn.Tanh(), second, nn.Tanh(), third], dtype, **settings)
    return model, torch.randn(2, 8, WIDTH, device=device, dtype=dtype, requires_grad=True)


def step(model, input, run=None):
    """The output and all gradients."""
    torch.manual_seed(1)
    output = run(model, input) if run else model(input)
    output.square().sum().backward()
    found, input.grad = [output, input.grad, *gradients(model)], None
    return found


def recomputed(is_reentrant=False, **options):
    return functools.partial(checkpoint, use_reentrant=is_reentrant, **options)


def assert_as_unpatched(model, input, run=None):
    expected = step(model, input, run)
    with fused():
        torch.testing.assert_close(step(model, input, run), expected, rtol=1e-4, atol=1e-4)


def fuses(model, input, **kwargs):
    with fused():
        return type(lora_layers.lora_layers(model)[0](input, **kwargs).grad_fn).__name__ == "_LoraLinearBackward"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("run", [None, recomputed(), recomputed(True)], ids=["whole", "plain", "reentrant"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_has_pefts_results_with_dropout_and_biases(kind, run, device):
    model, input = block(kind, device, bias=True, lora_dropout=0.2, use_rslora=True)
    assert fuses(model, input)
    for _ in range(2):  # On a GPU, the second step reuses matrices.
        assert_as_unpatched(model, input, run)


def _second_adapter(model):
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])


def _doubling(module):
    return module.register_forward_hook(lambda module, args, output: 2 * output)


def _own_forward(module):
    forward = module.forward
    module.forward = lambda input: 2 * forward(input)


def _first(model):
    return lora_layers.lora_layers(model)[0]


OTHERS = {
    "two adapters": _second_adapter,
    "a hook on lora_A": lambda model: _doubling(_first(model).lora_A["default"]),
    "a hook on lora_B": lambda model: _doubling(_first(model).lora_B["default"]),
    "a hook on no dropout": lambda model: _doubling(_first(model).lora_dropout["default"]),
    "a hook on the base": lambda model: _doubling(_first(model).base_layer),
    "a backward hook": lambda model: _first(model).lora_A["default"].register_full_backward_hook(lambda *_: None),
    "a replaced forward": lambda model: _own_forward(_first(model).base_layer),
    "a parametrization": lambda model: nn.utils.parametrize.register_parametrization(
        _first(model).lora_A["default"], "weight", nn.Tanh()
    ),
    "a trained scaling": lambda model: _first(model).scaling.update(default=torch.tensor(2.0, requires_grad=True)),
}


@pytest.mark.parametrize("change", OTHERS)
@pytest.mark.parametrize("kind", KINDS)
def test_anything_else_takes_pefts_path(kind, change):
    model, input = block(kind)
    OTHERS[change](model)
    assert not fuses(model, input)
    assert_as_unpatched(model, input, recomputed())


@pytest.mark.parametrize("setting", ["use_dora", "lora_bias"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_variant_takes_pefts_path(kind, setting):
    require("peft>=0.18")
    model, input = block(kind, bias=True, **{setting: True})
    assert not fuses(model, input)
    assert_as_unpatched(model, input, recomputed())


@pytest.mark.parametrize("offload", [False, True])
def test_the_hook_of_a_device_map_stands_in_the_way_only_if_it_offloads(offload):
    model, input = block("nf4")
    hook = AlignDevicesHook("cpu", offload=offload)
    add_hook_to_module(_first(model).lora_A["default"] if offload else _first(model).base_layer, hook)
    assert fuses(model, input) != offload


def test_a_global_hook_and_a_mixed_batch_take_pefts_path():
    model, input = block("nf4")
    with nn.modules.module.register_module_forward_hook(lambda *call: None):
        assert not fuses(model, input)
    assert not fuses(model, input, adapter_names=["default", "__base__"])


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_hook_may_come_or_go_before_the_recomputation(hooked):
    model, input = block("nf4")
    expected = step(model, input)[2:]

    def watching(name):
        lora_a = _first(model).lora_A["default"]
        return lora_a.register_forward_hook(lambda *call: None) if name == hooked else contextlib.nullcontext()

    with fused():
        with watching("forward"):
            loss = recomputed()(model, input).square().sum()
        with watching("backward"):
            loss.backward()
    torch.testing.assert_close(gradients(model), expected, rtol=1e-4, atol=1e-4)


def _hooked(model, input):
    with _first(model).lora_A["default"].register_forward_hook(lambda *call: None):
        return recomputed()(model, input)


def _reference(model, input):
    with model.disable_adapter():
        return model(input).detach()


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("other", [_hooked, _reference, lambda model, input: recomputed()(model, input[:, :0])])
def test_one_backward_pass_covers_a_fused_pass_and_one_that_is_not(other, is_first):
    passes = [other, recomputed()] if is_first else [recomputed(), other]
    assert_as_unpatched(*block("nf4"), lambda model, input: torch.cat([each(model, input) for each in passes], 1))


def test_reentrant_checkpointing_sees_a_hook_that_came_after_earlier_steps():
    model, input = block("nf4")
    with fused():
        step(model, input)
    _doubling(_first(model).lora_A["default"])
    assert_as_unpatched(model, input, recomputed(True))


def test_with_lora_a_frozen_no_input_is_saved():
    model, input = block("nf4")
    for layer in lora_layers.lora_layers(model):
        layer.lora_A.requires_grad_(False)
    assert_as_unpatched(model, input, lambda model, input: (hidden := input * 1).add_(model(hidden)))


def test_a_weight_that_has_moved_away_is_an_error_in_backward():
    model, input = block("nf4")
    with fused():
        loss, layer = model(input).sum(), _first(model).base_layer
        layer._parameters["weight"] = nn.Parameter(layer.weight.data.to("meta"), requires_grad=False)
        with pytest.raises(UnsupportedSetupError, match="has moved to meta"):
            loss.backward()


def test_vectorized_forward_and_backward_passes():
    def run(model, input):
        with torch.no_grad():
            mapped = torch.vmap(model)(input)
        output = model(input)
        return mapped, torch.autograd.grad(output, input, torch.stack([output, -output]), is_grads_batched=True)

    require("bitsandbytes>=0.50")
    expected = run(*block("nf4"))
    with fused():
        torch.testing.assert_close(run(*block("nf4")), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_adapter_has_the_bits_of_a_disabled_one(kind, bias, device):
    """DPO and GRPO compare the two, with and without gradients."""
    model, input = block(kind, device, torch.bfloat16, bias)
    for layer in lora_layers.lora_layers(model):
        layer.lora_B["default"].weight.data.zero_()
    with fused(), dequantized() as layers:
        output = model(input)
        with torch.no_grad(), model.disable_adapter():
            assert model(input).equal(output)
    assert len(layers) == 6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_recomputation_and_backward_share_a_matrix_and_the_last_product_is_skipped(kind, device):
    model, input = block(kind, device)
    first, second, third = (each.base_layer for each in lora_layers.lora_layers(model))
    for is_reentrant in (False, True):
        with fused():
            step(model, input, recomputed(is_reentrant))
            loss = recomputed(is_reentrant)(model, input).sum()
            with dequantized() as layers, torch.profiler.profile(record_shapes=True) as profile:
                loss.backward()
        assert layers == [first, second, third]
        products = [each for each in profile.events() if "mm" in each.name and [WIDTH, WIDTH] in each.input_shapes]
        assert len(products) == (6 if is_reentrant else 5)


def test_layers_without_an_adapter_share_theirs_too():
    model, input = block("nf4", target_modules=["4"])
    with fused():
        loss = recomputed()(model, input).sum()
        with dequantized() as layers:
            loss.backward()
    assert len(layers) == len(set(layers)) == 3


@contextlib.contextmanager
def alive_matrices():
    """A list that gets, at each dequantization, how many matrices are then alive; and a function that counts them."""
    storages, counts, dequantize = [], [], QuantizedWeight.dequantize

    def count():
        return sum(each() is not None for each in storages)

    def record(weight, *args):
        storages.append(weakref.ref((matrix := dequantize(weight, *args)).untyped_storage()))
        counts.append(count())
        return matrix

    with patcher.overriding(QuantizedWeight, dequantize=record):
        yield counts, count


def test_only_one_blocks_matrices_are_kept_and_none_after_the_step():
    model, input = block("nf4")
    with fused(), alive_matrices() as (counts, count):
        recomputed()(model, recomputed()(model, input)).sum().backward()
        assert (max(counts), count()) == (3, 0)


def test_the_kept_bytes_are_limited(monkeypatch):
    monkeypatch.setattr(reuse, "MOST_BYTES", 4 * WIDTH**2)
    model, input = block("nf4")
    with alive_matrices() as (counts, _):
        assert_as_unpatched(model, input, recomputed(True))
    assert max(counts) == 2


def test_a_backward_pass_that_raises_leaves_no_stale_matrix():
    model, input = block("nf4")
    last = lora_layers.lora_layers(model)[-1].lora_B["default"].weight
    with fused(), alive_matrices() as (_, count):
        with last.register_hook(lambda gradient: 1 / 0), pytest.raises(ZeroDivisionError):
            step(model, input, recomputed())
        assert count() == 2
        model(input)
        assert count() == 0


@pytest.mark.gpu
def test_a_gpu_keeps_matrices_only_where_earlier_steps_left_room():
    def decodes(rows):
        loss = recomputed()(model, input.repeat(1, rows, 1)).sum()
        with dequantized() as layers:
            loss.backward()
        return len(layers)

    model, input = block("nf4", "cuda")
    reuse._cache_of.cache_clear()
    with fused():
        assert [decodes(rows) for rows in (2, 2, 1, 3, 3)] == [5, 3, 3, 5, 3]
        torch.cuda.empty_cache()
        input.new_empty(2**28)  # A peak of 1 GiB, which is over four fifths of what the process may then use.
        cap = 1.1 * torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        try:
            assert decodes(1) == 5
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_a_token_is_generated_with_bitsandbytes_own_kernel():
    model, input = block("nf4", "cuda", torch.bfloat16)
    with torch.no_grad():
        expected = model(input[:, :1])
        with fused(), dequantized() as layers:
            assert model(input[:, :1]).equal(expected) and not layers


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_derivative(kind):
    def penalty(model, input):
        return torch.autograd.grad(model(input).square().sum(), input, create_graph=True)[0]

    assert_as_unpatched(*block(kind), penalty)


@pytest.mark.parametrize("kind", KINDS)
def test_selective_checkpointing_that_saves_every_product(kind):
    require("torch>=2.5")
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, saved)
    model, input = block(kind)
    expected = step(model, input)
    with fused():
        torch.testing.assert_close(step(model, input, recomputed(context_fn=contexts)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, input: model(input[0]),
        lambda model, input: model(input[0, 0]),
        lambda model, input: model(input[None].transpose(1, 2)),
        lambda model, input: model(input[:, :0]),
        lambda model, input: model(input).mul_(2),
        lambda model, input: model(input.detach()) + input,
    ],
    ids=["rows", "vector", "strided", "empty", "changed in place", "frozen input"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_other_inputs_and_uses(kind, run):
    assert_as_unpatched(*block(kind), run)


@pytest.mark.parametrize("run", [None, recomputed()], ids=["whole", "plain"])
def test_a_hook_on_a_parameter_changes_its_gradient_in_every_step(run):
    model, input = block("nf4")
    _first(model).lora_B["default"].weight.register_hook(torch.neg)
    expected = step(model, input, run)
    with fused():
        for _ in range(2):
            torch.testing.assert_close(step(model, input, run), expected, rtol=1e-4, atol=1e-4)


def test_changing_the_adapter_before_backward_is_an_error_as_in_peft():
    model, input = block("nf4")
    with fused():
        loss = model(input).sum()
        with torch.no_grad():
            _first(model).lora_B["default"].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_layer_that_has_run_pickles_without_quantshard():
    model, input = block("nf4")
    with fused():
        step(model, input, recomputed())
    assert b"quantshard" not in pickle.dumps(_first(model))
