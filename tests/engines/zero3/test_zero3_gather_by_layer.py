"""All-gathering a layer at a time changes the collectives, but gives the results of gathering by module."""

import copy
import types

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from transformers.modeling_outputs import CausalLMOutput

from tests.support import formats, jobs, steps, traffic, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import UNFUSED, ranks, require, scratch

pytest.importorskip("deepspeed")

BY_MODULE = {"skip": ["zero3_gather_by_layer", "zero3_update_in_bulk", "fused_lora"]}


def both(case, *args, world=2, **kwargs):
    """Each rank's result when gathering by layer, and when gathering by module. Only the first could fuse LoRA."""
    group = ranks(world=world)
    return group.run(case, *args, patches=UNFUSED, **kwargs), group.run(case, *args, patches=BY_MODULE, **kwargs)


def require_by_module(checkpointing):
    if checkpointing == "plain":
        require("deepspeed>=0.20")  # Older ones fail by module.


def train(path, build, settings):
    with zero3.configured(**{**steps.AUTO, **settings}) as config:
        engine = zero3.initialize(steps.qlora(path, **build), {**config, "gradient_clipping": 0.1})
        seen = steps.under_zero3(engine, 4)
        engine.destroy()
        return seen


@cases(
    "kind, world, build, settings",
    fast=[("odd", 3, {"checkpointing": "reentrant", "storage": "uint8"}, {"accumulation": 2})],
    slow=[
        ("llama", 2, {"checkpointing": "plain"}, {"accumulation": 2}),
        ("llama", 2, {"storage": "bfloat16", "use_dora": True}, {"accumulation": 2}),
        ("odd_opt", 3, {"checkpointing": "plain", "target_modules": ["q_proj", "fc1"], "bias": "all"}, {}),
        ("llama", 2, {"checkpointing": "plain"}, {"offload_param": {"device": "cpu"}}),
        ("llama", 2, {"bits": 8, "checkpointing": "reentrant"}, {}),
        ("llama", 2, {"checkpointing": "plain", "dtype": "float32"}, {"dtype": "float32", "reduce_scatter": False}),
        ("llama", 2, {"modules_to_save": ["lm_head", "input_layernorm"]}, {"stage3_max_live_parameters": 12_000}),
        ("llama", 2, {"checkpointing": "plain"}, {"zero_hpz_partition_size": 2}),
        ("t5", 2, {"auto": "AutoModelForSeq2SeqLM", "target_modules": ["q", "v", "wo"]}, {}),
    ],
)
def test_losses_and_gradients_keep_their_bits(kind, world, build, settings):
    require_by_module(build.get("checkpointing"))
    if build.get("use_dora") or build.get("bits") or build.get("modules_to_save"):
        require("transformers>=5")
    by_layer, by_module = both(train, checkpoint(kind), build, settings, world=world)
    assert by_layer == by_module


@cases("name", fast=["fp8"], slow=["awq"], among=formats.FORMATS)
def test_each_format_is_gathered_by_layer_and_keeps_its_bits(name):
    path = formats.published(name)
    by_layer, by_module = both(train, path, {"checkpointing": "reentrant"}, {})
    assert by_layer == by_module
    (by_layer, _), (by_module, _) = both(traffic_of_a_step, path, "reentrant")
    assert by_layer["bytes"] <= by_module["bytes"]
    room_for_8_bits = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 200_000}
    (by_layer, _), (by_module, _) = both(traffic_of_a_step, path, "reentrant", **room_for_8_bits)
    assert by_layer["gathers"] <= 4 * 2 + 7 < by_module["gathers"] / 2  # Four a layer, and those outside the layers.


def traffic_of_a_step(path, checkpointing, leaves=None, **settings):
    from deepspeed.utils import set_z3_leaf_modules

    with zero3.configured(**{**steps.AUTO, **settings}) as config:
        model = steps.qlora(path, checkpointing)
        if leaves:
            set_z3_leaf_modules(model, [type(getattr(steps.layers_of(model)[0], leaves))])
        engine, layers = zero3.initialize(model, config), steps.layers_of(model)
        zero3.train(engine, 3)
        with traffic.Collectives() as seen, traffic.present(layers) as samples:
            zero3.train(engine, 1)
    size = traffic.packed_size(layers[0])
    present = [[each / size for each in row] for row in samples]
    return {"bytes": sum(seen.gathers), "gathers": len(seen.gathers), "layer": size, "layers": present}


def peak(outcome):
    return max(map(sum, outcome["layers"]))


@cases(
    "checkpointing, settings",
    fast=[(None, {})],
    slow=[("plain", {"stage3_max_reuse_distance": 0})],
    rest=[("reentrant", {})],
)
def test_no_more_bytes_are_gathered_and_at_most_two_more_layers_are_held(checkpointing, settings):
    require_by_module(checkpointing)
    (by_layer, _), (by_module, _) = both(traffic_of_a_step, checkpoint("tall"), checkpointing, **settings)
    # Without checkpointing, the first layer's backward needs no weight whose input is the frozen embedding.
    assert by_layer["bytes"] <= by_module["bytes"] + (0 if checkpointing else by_layer["layer"] / 3)
    assert peak(by_layer) <= peak(by_module) + 2


def test_the_next_layer_is_prefetched_while_one_computes():
    samples = ranks().run(traffic_of_a_step, checkpoint("tall"), None, stage3_max_reuse_distance=0)[0]["layers"]
    forward = samples[: 8 * 7]
    assert all(forward[7 * layer][layer + 1] == 1 for layer in range(7))
    assert all(samples[8 * 7 + 7 * step][6 - step] == 1 for step in range(7))


def layers_beside_a_fused_loss(path):
    def forward(self, input_ids, labels, **kwargs):
        """Uses the head as Liger does. ZeRO-3 then keeps it gathered for the whole step."""
        logits = self.model(input_ids).last_hidden_state @ self.lm_head.weight.t()
        return CausalLMOutput(loss=self.loss_function(logits, labels, self.config.vocab_size))

    limit = 100_000
    with zero3.configured(**{**steps.AUTO, "stage3_max_reuse_distance": 0}) as config:
        base = jobs.load(path, storage="uint8")
        base.forward, base.config.vocab_size = types.MethodType(forward, base), limit // 64 + 1
        base.lm_head = torch.nn.Linear(64, base.config.vocab_size, False, jobs.DEVICE, torch.bfloat16)
        engine = zero3.initialize(jobs.add_lora(base, target_modules=steps.ALL_LINEAR), config)
        zero3.train(engine, 3)
        with traffic.present(steps.layers_of(engine)) as samples:
            zero3.train(engine, 1)
    return [sum(map(bool, sample)) for sample in samples], max(map(sum, samples)) / limit


def test_a_head_that_stays_gathered_does_not_stop_the_prefetch():
    for layers, of_limit in ranks().run(layers_beside_a_fused_loss, checkpoint("tall")):
        forward, backward = layers[: 7 * 7], layers[8 * 7 : 15 * 7]  # The last layer of each pass has no next one.
        assert min(forward) > 1 and min(backward) > 1 and of_limit <= 1, layers


@parameterized.expand(
    [
        ({"stage3_prefetch_bucket_size": 0}, 1),
        ({"stage3_max_live_parameters": 0}, 1),
        ({"stage3_max_live_parameters": 12_000}, 0.75),
    ]
)
def test_the_configs_limits_are_respected(settings, layers):
    outcome = ranks().run(traffic_of_a_step, checkpoint(), None, stage3_max_reuse_distance=0, **settings)[0]
    assert 0 < peak(outcome) <= layers


def test_the_users_leaf_module_is_gathered_by_itself():
    settings = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 0}
    samples = ranks().run(traffic_of_a_step, checkpoint(), None, "mlp", **settings)[0]["layers"]
    attention, mlp = 8 / 23, 15 / 23  # Their fractions of a layer's weights.
    assert [sum(sample) for sample in samples[:7]] == pytest.approx([attention] * 4 + [mlp] * 3)


def _twice(engine, step):
    return steps.own_loss(engine, step) + steps.own_loss(engine, step + 5)


def _through_a_part(engine, step):
    layer, hidden = steps.layers_of(engine)[1], torch.ones(1, 3, 64, dtype=torch.bfloat16, device=jobs.DEVICE)
    loss = steps.own_loss(engine, step)
    return (
        loss + layer.mlp(layer.input_layernorm(hidden)).float().square().mean() + layer.self_attn.q_proj(hidden).mean()
    )


def _also_from_inside_a_layer(engine, step):
    seen = []
    with steps.layers_of(engine)[1].self_attn.v_proj.base_layer.register_forward_hook(lambda *io: seen.append(io[2])):
        return steps.own_loss(engine, step) + seen[0].float().square().mean()


def _through_a_base_layer(engine, step):
    loss = _after_a_failure(engine, step)
    hidden = torch.ones(1, 3, 64, dtype=torch.bfloat16, device=jobs.DEVICE)
    return loss + steps.layers_of(engine)[1].mlp.up_proj.base_layer(hidden).mean()


def _reading_a_weight_inside_a_layer(engine, step):
    from deepspeed.runtime.zero import GatheredParameters

    layer = steps.layers_of(engine)[0]
    packed, norm = layer.mlp.up_proj.base_layer.weight, layer.post_attention_layernorm.weight

    def edit(*call):
        with GatheredParameters(packed):
            assert packed.numel()
        with torch.no_grad(), GatheredParameters(norm, modifier_rank=0):
            norm.mul_(0.9)

    with layer.self_attn.register_forward_hook(edit):
        return steps.own_loss(engine, step)


def _after_generating(engine, step):
    with torch.inference_mode(step == 1):
        tokens = engine.module.generate(input_ids=jobs.batch()["input_ids"], max_new_tokens=2, synced_gpus=True)
    return steps.own_loss(engine, int(tokens[0, -1]))


def _after_generating_as_trl_does(engine, step):
    from deepspeed.runtime.zero import GatheredParameters
    from trl.models.utils import add_hooks, remove_hooks

    with GatheredParameters(engine.parameters()):
        remove_hooks(engine)
        tokens = engine.module.generate(input_ids=jobs.batch()["input_ids"], max_new_tokens=2)
        add_hooks(engine)
    return steps.own_loss(engine, int(tokens[0, -1]))


def _after_a_failure(engine, step):
    def fail(*call):
        raise MemoryError

    with steps.layers_of(engine)[1].mlp.register_forward_pre_hook(fail), pytest.raises(MemoryError):
        steps.own_loss(engine, step)
    return steps.own_loss(engine, step)


def _after_a_copy(engine, step):
    assert copy.deepcopy(steps.layers_of(engine)[0].input_layernorm) is not None
    return steps.own_loss(engine, step)


def follow(path, script, checkpointing):
    with zero3.configured() as config:
        return steps.under_zero3(zero3.initialize(steps.qlora(path, checkpointing), config), 3, globals()[script])


@cases(
    "script, checkpointing",
    fast=[("_twice", "plain"), ("_through_a_base_layer", None)],
    slow=[
        ("_through_a_part", None),
        ("_also_from_inside_a_layer", None),
        ("_also_from_inside_a_layer", "plain"),
        ("_reading_a_weight_inside_a_layer", None),
        ("_after_generating", None),
        ("_after_generating_as_trl_does", None),
        ("_after_a_copy", None),
    ],
    rest=[("_twice", None), ("_after_a_failure", None)],
)
def test_scripts_that_reach_inside_a_layer(script, checkpointing):
    require("deepspeed>=0.20")
    if "trl" in script:
        pytest.importorskip("trl")
    by_layer, by_module = both(follow, checkpoint(), script, checkpointing)
    assert by_layer == by_module
    for fused, unfused in zip(ranks().run(follow, checkpoint(), script, checkpointing), by_layer, strict=True):
        if "generating" not in script:  # There the last bits may choose another token, and so other data.
            assert [loss for loss, _ in fused] == pytest.approx([loss for loss, _ in unfused], rel=0.005)


def _from_inside_a_layer(model):
    seen = []
    with steps.layers_of(model)[1].self_attn.v_proj.register_forward_hook(lambda *call: seen.append(call[2])):
        jobs.loss_of(model)
    return seen[0].float().square().mean()


def train_from_inside(path, checkpointing):
    reference = zero3.cast_as_configured(steps.qlora(path, checkpointing))
    optimizer, expected = torch.optim.SGD(jobs.trainable(reference), lr=0.05), []
    with zero3.configured() as config:
        engine = zero3.initialize(steps.qlora(path, checkpointing), config)
        for _ in range(3):
            losses = [_from_inside_a_layer(model) for model in (engine, reference)]
            engine.backward(losses[0])
            engine.step()
            losses[1].backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.append([loss.item() for loss in losses])
    return expected


@parameterized.expand([(None,), ("plain",)])
def test_a_loss_may_come_from_inside_a_layer_alone(checkpointing):
    """The reference is unsharded, because gathering by module fails here."""
    for losses in ranks().run(train_from_inside, checkpoint(), checkpointing):
        sharded, unsharded = zip(*losses, strict=True)
        assert sharded == pytest.approx(unsharded, rel=0.01)
        assert sharded[-1] != sharded[0]


def compiled(path):
    torch.compiler.reset()
    with zero3.configured(**steps.AUTO) as config:
        engine = zero3.initialize(steps.qlora(path), config)
        engine.compile(backend="eager")
        return steps.under_zero3(engine, 3)


@pytest.mark.slow
def test_a_compiled_model_trains_alike():
    by_layer, by_module = both(compiled, checkpoint())
    assert by_layer == by_module


def train_experts(path, **settings):
    def build():
        return steps.qlora(path, dtype="float32", target_modules=["q_proj", "v_proj"])

    with zero3.configured(dtype="float32", **settings) as config:
        engine, losses = zero3.initialize(build(), config), []
        with traffic.present(steps.layers_of(engine)) as samples:
            for step in range(4):
                loss = steps.routed_loss(engine, step, dist.get_rank())
                engine.backward(loss)
                engine.step()
                losses.append(loss.item())
    return losses, steps.routed_reference(build(), 4), max(sum(map(bool, sample)) for sample in samples)


@cases(
    "settings, layers",
    fast=[(steps.AUTO, 4)],
    slow=[({"reduce_bucket_size": 1000}, 1), ({"stage3_max_live_parameters": 10}, 1)],
)
def test_remote_code_whose_ranks_take_different_experts(settings, layers):
    for losses, reference, present in ranks().run(train_experts, checkpoint("remote_experts"), **settings):
        assert losses == pytest.approx(reference, abs=1e-4)
        assert present <= layers


def train_recomputing_experts(path):
    def recompute(expert):
        forward = expert.forward
        expert.forward = lambda hidden: torch.utils.checkpoint.checkpoint(forward, hidden, use_reentrant=True)

    def loss_of(engine, step):
        ids = torch.arange(8, device=jobs.DEVICE)[None] + step
        return engine(input_ids=ids, labels=ids).loss

    with zero3.configured(dtype="float32", reduce_bucket_size=10**6) as config:
        model = steps.qlora(path, dtype="float32", target_modules=["q_proj", "v_proj"])
        for layer in steps.layers_of(model):
            for expert in layer.experts:
                recompute(expert)
        return steps.under_zero3(zero3.initialize(model, config), 2, loss_of)


@pytest.mark.slow
def test_experts_may_recompute_themselves():
    by_layer, by_module = both(train_recomputing_experts, checkpoint("remote_experts"))
    assert by_layer == by_module


def adapter_under_autocast(path):
    with zero3.configured(dtype="float32", stage3_param_persistence_threshold=700) as config:
        model = steps.qlora(path, dtype="float32")
        engine = zero3.initialize(model, {**config, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
        losses = zero3.train(engine)
        with jobs.gathered(jobs.trainable(model)):
            return losses, list(map(jobs.digest, jobs.trainable(model)))


def test_deepspeeds_autocast_does_not_round_what_stays_gathered():
    require("deepspeed>=0.20")
    by_layer, by_module = both(adapter_under_autocast, checkpoint())
    assert by_layer == by_module


def gathered_together(path, auto):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path, auto=auto), target_modules="all-linear" if "Seq" in auto else ["q_proj"])
        zero3.initialize(model, config)
    return {type(module).__name__ for module in model.modules() if module._external_params}


@parameterized.expand(
    [
        ("bart", "AutoModelForSeq2SeqLM", {"BartEncoderLayer", "BartDecoderLayer"}),
        ("llava", "LlavaForConditionalGeneration", {"CLIPEncoderLayer", "LlamaDecoderLayer"}),
        ("mixtral", "AutoModelForCausalLM", {"MixtralDecoderLayer"}),
    ]
)
def test_the_models_own_layer_classes_are_gathered_together(kind, auto, expected):
    assert expected <= ranks().run(gathered_together, checkpoint(kind), auto)[0]


def resume(path, folder, saves):
    with zero3.configured(**steps.AUTO) as config:
        engine = zero3.initialize(steps.qlora(path, "reentrant"), config, torch.optim.AdamW)
        if saves:
            steps.under_zero3(engine, 2)
            engine.save_checkpoint(folder)
        else:
            engine.load_checkpoint(folder)
        return steps.under_zero3(engine, 2)


@cases("saving, loading", fast=[(UNFUSED, BY_MODULE)], slow=[(BY_MODULE, UNFUSED)])
def test_a_checkpoint_resumes_with_the_other_way_of_gathering(saving, loading):
    folder = scratch()
    straight = ranks().run(resume, checkpoint(), folder, True, patches=saving)
    assert ranks().run(resume, checkpoint(), folder, False, patches=loading) == straight
