"""A gathered weight starts at a multiple of 16 bytes. Otherwise CUDA crashes, while the CPU shows nothing."""

import itertools

import torch

from tests.support import fsdp, jobs, traffic, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import fresh_cpu_ranks, ranks, require


def misaligned(path, engine, **settings):
    offsets = {}

    def record(name, layer):
        offsets[name] = layer.weight.data_ptr() % 16, layer.quant_state.absmax.data_ptr() % 4

    if engine == "zero3":
        with zero3.configured() as config:
            model = zero3.initialize(jobs.add_lora(jobs.load(path, **settings)), config)
    else:
        accelerator = fsdp.accelerator(int(engine[-1]))
        model = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path, **settings)))[0]
    for name, layer in model.named_modules():
        if type(layer).__name__ == "Linear4bit" and not hasattr(layer, "base_layer"):
            layer.register_forward_pre_hook(lambda layer, _, name=name: record(name, layer))
    with torch.no_grad():
        jobs.loss_of(model)
    assert len(offsets) >= 12
    return {name: offset for name, offset in offsets.items() if any(offset)}


@cases("world", fast=[3], among=range(1, 8))
def test_every_gathered_weight_is_aligned(world):
    require("deepspeed", "transformers>=5")
    engines = ["zero3", "fsdp1", "fsdp2"] if world > 1 else ["zero3", "fsdp2"]  # One FSDP1 rank shards nothing.
    # In the second, biases and norms of uneven sizes lie between the weights.
    cases = [("llama", {}), ("odd_opt", {"storage": "uint8", "double": True})]
    with fresh_cpu_ranks(world=world) as group:
        for engine, (kind, settings) in itertools.product(engines, cases):
            assert group.run(misaligned, checkpoint(kind), engine, **settings) == [{}] * world, (engine, kind)


def bytes_in_a_row(path):
    with zero3.configured() as config:
        engine = zero3.initialize(jobs.add_lora(jobs.load(path, storage="uint8"), r=3), config)
        zero3.train(engine, 2)
        layer = next(each for each in engine.modules() if type(each).__name__.endswith("DecoderLayer"))
        with traffic.Collectives() as seen:
            parameters = list(layer.parameters())
            parameters[0].all_gather_coalesced([each for each in parameters if not each.numel()]).wait()
    return [size // torch.distributed.get_world_size() for size in seen.gathers]


def test_each_ranks_part_of_a_zero3_all_gather_is_aligned():
    """Otherwise NCCL copies it one byte at a time."""
    require("deepspeed")
    for (size,) in ranks(world=3).run(bytes_in_a_row, checkpoint("odd")):
        assert size % 16 == 0
