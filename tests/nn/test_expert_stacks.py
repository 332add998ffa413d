"""A packed stack in one process: what it decodes to, how little of it at a time, and how models use it."""

import copy
import functools
import io
import pickle
import weakref

import pytest
import torch
import transformers as tf
from torch import nn

import quantshard
from quantshard.architectures import fused_experts
from quantshard.formats import format_for, stack_packing
from quantshard.formats.base import Site
from quantshard.nn.matmul import LowRankTerm
from quantshard.nn.moe.batches import dequantize_all
from quantshard.nn.moe.experts import active_terms, use_packing
from quantshard.nn.weights import QuantizedWeight, quantized_weights
from quantshard.patching import scope
from tests.support import experts, jobs, packers
from tests.support.checks import our_warnings
from tests.support.experts import through_nf4
from tests.support.ranks import ranks, require

COUNT, HIDDEN, INNER = 8, 64, 192
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def has_fused_experts():
    require("transformers>=5")


def packed(name, outputs, inputs, projections=1, is_fused=False, transposed=False):
    """A stack's packing, its bytes, and what they stand for as (experts, out, in)."""
    (config, packer), shape = packers.VARIANTS[name], (outputs // projections, inputs)
    layers = [[packer(*shape, 0.1) for _ in range(projections)] for _ in range(COUNT)]
    values = torch.stack([torch.cat([matrix.float() for _, matrix in expert]) for expert in layers])
    layout, describe = (
        ((values.mT if transposed else values).shape, transposed),
        format_for(config).layout,
    )
    if is_fused:
        stored = {suffix: torch.stack([expert[0][0][suffix] for expert in layers]) for suffix in layers[0][0][0]}
        packing = stack_packing.of_fused(describe(Site(["stack"], *shape, config, COUNT), stored), {}, *layout)
        return packing, packing.join(stored), values
    site = Site(["layer"], *shape, config)
    described = [{str(place): describe(site, parts) for place, (parts, _) in enumerate(each)} for each in layers]
    stored = {
        f"{index}.{place}.{suffix}": tensor
        for index, expert in enumerate(layers)
        for place, (parts, _) in enumerate(expert)
        for suffix, tensor in parts.items()
    }
    packing = stack_packing.of_experts(described, *layout)
    return packing, packing.join(stored), values


def weight_of(packing, data):
    (module := nn.Module()).stack = packing.new_weight(data)
    return QuantizedWeight(module, "stack", packing.format, packing)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", packers.VARIANTS)
def test_any_choice_of_experts_decodes_to_their_matrices(name, device):
    torch.manual_seed(0)
    for layout in [{"projections": 2}, {"is_fused": True, "transposed": True}]:
        packing, data, values = packed(name, 48, 192, **layout)
        matrices = weight_of(packing, data.to(device)).dequantize(torch.bfloat16, [5, 6, None, 0, 0, 1, 7]).cpu()
        in_order = matrices.mT if "is_fused" in layout else matrices
        assert in_order[[0, 1, 3, 4, 5, 6]].equal(values[[5, 6, 0, 0, 1, 7]].bfloat16())


def decoded_from_selection(weight, chosen):
    """These experts, decoded from only the bytes that `select` names."""
    selection, data = weight.select(chosen), weight.read_bytes()
    data = torch.cat([data, data.new_zeros(16)])
    pieces = [data[span.start : span.stop] for span in selection.spans]
    if selection.scales:
        pieces.append(
            selection.scales.tensor.view(torch.uint8)[selection.scale_span.start : selection.scale_span.stop]
        )
    return selection.decoder.dequantize(own := torch.cat(pieces), torch.bfloat16, chosen), len(own)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", packers.VARIANTS)
def test_some_experts_decode_from_their_own_bytes(name, device):
    torch.manual_seed(0)
    for layout in [{"projections": 2}, {"is_fused": True, "transposed": True}]:
        packing, data, _ = packed(name, 48, 192, **layout)
        weight = weight_of(packing, data.to(device))
        for chosen in (range(3), range(5, 8)):
            matrices, size = decoded_from_selection(weight, chosen)
            assert matrices.equal(weight.dequantize(torch.bfloat16, chosen))
            assert size <= packing.nbytes * 3 / 8 + 64


def test_the_order_of_a_packed_stacks_bytes_stays():
    """A script may have saved shards of it through torch.distributed.checkpoint."""
    apart, fused = packed("awq", 16, 32, projections=2)[0], packed("mxfp4", 16, 32, is_fused=True)[0]
    assert [(part.suffix, part.start) for part in (*apart.parts[2:7], *fused.parts)] == [
        *[("0.0.qzeros", 144), ("0.1.qweight", 160), ("0.1.scales", 288), ("0.1.qzeros", 304), ("1.0.qweight", 320)],
        *[("blocks", 0), ("scales", 2048)],
    ]


def nf4_stack(values, double=False, **options):
    from bitsandbytes.nn import Params4bit

    from quantshard.loading import bnb_experts

    module = nn.Module()
    module.stack = bnb_experts.quantize(values, Params4bit(quant_type="nf4", compress_statistics=double, **options))
    bnb_experts.dequantize_in_forward(module)
    return quantized_weights(module)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("shape", [(8, 96, 128), (8, 10, 14)])
def test_nf4_has_the_bits_of_the_stack_quantized_in_one_piece(shape, double, device, monkeypatch):
    F = pytest.importorskip("bitsandbytes.functional")
    monkeypatch.setattr("quantshard.loading.bnb_experts._PIECE", 192)
    values = torch.randn(shape, dtype=torch.bfloat16, device=device)
    codes, state = F.quantize_4bit(values, quant_type="nf4", compress_statistics=double)
    weight = nf4_stack(values, double)
    assert weight.tensor.equal(codes) and weight.tensor.quant_state.absmax.equal(state.absmax)
    expected = through_nf4(values, compress_statistics=double)[[3, 4, 7, 0]]
    assert weight.dequantize(torch.bfloat16, [3, 4, 7, 0]).equal(expected)
    assert decoded_from_selection(weight, range(3, 5))[0].equal(expected[:2])
    assert decoded_from_selection(weight, range(7, 8))[0].equal(expected[2:3])


def mixtral_experts(implementation, device="cpu", dtype=torch.float32):
    """Two modules of experts: one with packed stacks, and one with their decoded values."""
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    torch.manual_seed(0)
    config = tf.MixtralConfig(hidden_size=HIDDEN, intermediate_size=INNER, experts_implementation=implementation)
    ours, twin = (MixtralExperts(config).to(device, dtype).requires_grad_(False) for _ in range(2))
    for name, shape in {"gate_up_proj": (2 * INNER, HIDDEN, 2), "down_proj": (HIDDEN, INNER)}.items():
        packing, data, values = packed("int4", *shape)
        use_packing(ours, name, packing)
        setattr(ours, name, packing.new_weight(data.to(device)))
        getattr(twin, name).copy_(values)
    return ours, twin


def output_and_gradient(module, routes, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    hidden = torch.randn(len(routes), HIDDEN, device=device, dtype=dtype, requires_grad=True)
    output = module(
        hidden, torch.tensor(routes, device=device), torch.rand(len(routes), 2, device=device, dtype=dtype)
    )
    return output, *torch.autograd.grad(output.square().sum(), hidden)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_only_experts_with_tokens_are_decoded_and_a_quarter_of_the_layer_at_most(implementation, device, monkeypatch):
    dtype, routes = torch.bfloat16 if device == "cuda" else torch.float32, [[0, 1], [1, 6], [3, 6], [7, 0]] * 5
    ours, twin = mixtral_experts(implementation, device, dtype)
    decoded, alive, dequantize = set(), [], stack_packing.StackPacking.dequantize

    def note(stack, data, dtype, experts):
        matrices = dequantize(stack, data, dtype, experts)
        decoded.update(expert for expert in experts if expert is not None)
        alive.append(weakref.ref(matrices.untyped_storage()))
        held = {each().data_ptr(): each().nbytes() for each in alive if each() is not None}
        assert sum(held.values()) <= COUNT * 3 * HIDDEN * INNER * dtype.itemsize / 4
        return matrices

    monkeypatch.setattr(stack_packing.StackPacking, "dequantize", note)
    actual, expected = (output_and_gradient(each, routes, device, dtype) for each in (ours, twin))
    torch.testing.assert_close(actual, expected, **({"rtol": 0.02, "atol": 0.1} if device == "cuda" else {}))
    assert decoded == {0, 1, 3, 6, 7}


def test_without_a_grouped_kernel_the_host_reads_the_routing_once_for_a_layer():
    from tests.support.traffic import Operators

    ours, _ = mixtral_experts("grouped_mm")
    term = LowRankTerm(torch.ones(COUNT, HIDDEN, 2, requires_grad=True), torch.ones(COUNT, 2, INNER), 1.0)
    with Operators() as seen, scope.setting(active_terms, [(ours, "down_proj", term)]):
        output_and_gradient(ours, [[0, 1], [1, 6], [3, 6], [7, 0]])
    assert seen.calls["mm"] and not any("grouped_mm" in name for name in seen.calls)  # Each of those would wait.


def decoded_in_llama4(path):
    from tests.support import zero3

    with zero3.configured(dtype="float32") as config:
        model = zero3.initialize(experts.adapted(experts.load(path)), config)
    layer, decoded, routed = model.module.base_model.model.model.layers[1].feed_forward, [], set()
    layer.router.register_forward_hook(lambda router, args, output: routed.update(output[1].argmax(-1).tolist()))

    def note(index, dequantize, data, dtype, chosen):
        decoded.extend(chosen or [index])
        return dequantize(data, dtype, chosen)

    module = layer.experts.get_base_layer()
    is_list = isinstance(module, nn.ModuleList)
    for index, packing in enumerate(
        [each.up_proj.packing for each in module] if is_list else [module.packings["down_proj"]]
    ):
        vars(packing)["dequantize"] = functools.partial(note, index, packing.dequantize)
    model.backward(model(**jobs.batch(length=3), use_cache=False).loss)
    return sorted(decoded), sorted([*routed] * 2)


@pytest.mark.parametrize(("name", "layout"), [("fp8", "fused"), ("float8", "apart")])
def test_llama4_decodes_only_the_experts_that_it_routes_to(name, layout):
    require("deepspeed")
    path = experts.source(name, "llama4_text", layout)
    for decoded, routed in ranks().run(decoded_in_llama4, path, patches={"skip": ["expert_parallel"]}):
        assert decoded == routed and len(decoded) <= 6


def test_llama4_leaves_out_the_rows_of_tokens_that_go_elsewhere():
    from quantshard.nn.moe import llama4

    torch.manual_seed(0)
    hidden = torch.randn(4, 300, 8) * (torch.randint(3, (300,)) == torch.tensor([[0], [7], [1], [2]]))[..., None]
    seen = []
    output = llama4.on_routed_tokens(lambda *args: seen.extend(args) or args[1] * 2, hidden.view(-1, 8), 4)
    assert (seen[0], len(seen[1])) == ([0, 2, 3], 3 * 128)
    assert output.equal(hidden.view(-1, 8) * 2)


class EinsumExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.empty(COUNT, HIDDEN, HIDDEN))

    def forward(self, hidden):
        return torch.einsum("ti,eoi->to", hidden, self.stack)


def test_a_model_that_needs_the_full_stack_gets_it_with_a_warning():
    packing, data, values = packed("fp8", HIDDEN, HIDDEN)
    use_packing(module := EinsumExperts(), "stack", packing)
    module.stack, hidden = packing.new_weight(data), torch.randn(3, HIDDEN, requires_grad=True)
    with our_warnings() as warnings:
        module(hidden).sum().backward()
    torch.testing.assert_close(hidden.grad[0], values.sum((0, 1)))
    assert "all of a layer's experts are decoded at once" in warnings[0]

    term = LowRankTerm(torch.ones(COUNT, HIDDEN, 1), torch.ones(COUNT, 1, HIDDEN), 1.0)
    refused = pytest.raises(quantshard.UnsupportedSetupError, match="cannot take an adapter")
    with scope.setting(active_terms, [(module, "stack", term)]), refused:
        module(hidden)


def experts_classes():
    """Each of transformers' classes of experts that declares its layout."""
    import importlib
    import re
    from pathlib import Path

    for file in sorted(Path(tf.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", file.read_text(), re.M):
            yield getattr(importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}"), name)


class Sizes:
    """A config that has every size which any class of experts asks for."""

    def __getattr__(self, name):
        if "act" in name:
            return "silu"
        return COUNT if "experts" in name else 64 if name.endswith(("size", "dim")) else 1.0


@pytest.mark.slow
def test_every_experts_class_runs_in_each_implementation_without_decoding_all_experts():
    pytest.importorskip("bitsandbytes")
    from quantshard.loading import bnb_experts

    ran = []
    for cls in experts_classes():
        try:
            twin = cls(config := Sizes()).requires_grad_(False)
        except (TypeError, RuntimeError):  # It takes more than a config.
            continue
        for parameter in twin.parameters():
            parameter.normal_(std=0.1)
        ours = copy.copy(twin)
        ours._parameters = dict(twin._parameters)
        for _, _, name in fused_experts(twin):
            weight = nf4_stack(getattr(twin, name).data)
            ours._parameters[name], twin._parameters[name] = weight.tensor, dequantize_all(weight, torch.float32)
        bnb_experts.dequantize_in_forward(ours)
        for config._experts_implementation in ("eager", "grouped_mm", "batched_mm"):
            with our_warnings() as warnings:
                actual, expected = (output_and_gradient(each, [[0, 1], [1, 6], [3, 6]]) for each in (ours, twin))
            assert not warnings, warnings
            torch.testing.assert_close(actual, expected, msg=cls.__name__)
        ran += [cls] * bool(quantized_weights(ours))
    assert len(ran) > 40


def copies(path):
    model = experts.load(path, device_map=jobs.DEVICE)
    torch.save(model, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for module in unpickled.modules():  # As the first release wrote it.
        if hasattr(module, "expert_states"):
            import transformers_ext.quantize_experts as first

            module.forward = functools.partial(first._forward, *module.forward.args)
    compiled = torch.compile(adapted := experts.adapted(copy.deepcopy(model)), backend="eager")
    adapted = pickle.loads(pickle.dumps(adapted))
    losses = [jobs.loss_of(each).item() for each in (model, copy.deepcopy(model), unpickled, adapted, compiled)]
    generated = [each.generate(jobs.batch()["input_ids"], max_new_tokens=4) for each in (model, experts.twin(path))]
    return losses, generated[0].equal(generated[1])


def test_in_one_process_a_model_can_be_copied_pickled_compiled_and_generate():
    [(losses, generates_alike)] = ranks(world=1).run(copies, experts.source("nf4", "mixtral"), patches=experts.OPT_IN)
    assert losses[0] == losses[1] == losses[2] != losses[3] == pytest.approx(losses[4], abs=1e-5)
    assert generates_alike


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nf4", "fp8-128"])
def test_a_stack_of_more_than_2_to_the_31_values(name):
    """FP8's bytes pass that size too."""
    count, shape = 136, (4096, 4096)
    torch.manual_seed(0)
    if name == "nf4":
        import bitsandbytes.functional as F

        values = torch.randn(count, *shape, dtype=torch.bfloat16, device="cuda")
        weight, last = nf4_stack(values), F.dequantize_4bit(*F.quantize_4bit(values[-2:], quant_type="nf4"))
    else:
        config = packers.VARIANTS[name][0]
        codes = torch.randint(100, (count, *shape), dtype=torch.uint8, device="cuda").view(packers.E4M3)
        stored = {"weight": codes, "weight_scale_inv": (scales := torch.rand(count, 32, 32, device="cuda"))}
        described = format_for(config).layout(Site(["stack"], *shape, config, count), stored)
        packing = stack_packing.of_fused(described, {}, codes.shape, False)
        spread = scales[-2:].repeat_interleave(128, 1).repeat_interleave(128, 2)
        weight, last = weight_of(packing, packing.join(stored)), (codes[-2:].float() * spread).bfloat16()
    assert weight.dequantize(torch.bfloat16, [count - 2, count - 1]).equal(last)
