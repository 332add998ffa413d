"""The shards that the reader gives each rank join into the tensor that an unsharded load gives."""

import random

import torch
from bitsandbytes.nn import Int8Params, Params4bit
from parameterized import parameterized
from safetensors.torch import save_file

from quantshard.checkpoint.reader import Reader, Request
from quantshard.checkpoint.stored_tensor import fuse_experts, index_files
from quantshard.distributed.parameter import local_shard, new_sharded_parameter
from quantshard.distributed.shard import Placement, ShardGroup, as_bytes
from quantshard.formats.bnb_4bit import Bnb4Bit
from quantshard.formats.bnb_8bit import Bnb8Bit
from tests.support.ranks import require, scratch

CPU = torch.device("cpu")


def stored(tensors):
    path = f"{scratch()}/model.safetensors"
    save_file(tensors, path)
    return index_files([path])


def joined(tensors):
    shards = [local_shard(tensor) for tensor in tensors]
    return as_bytes(torch.cat([shard.local[: len(shard.span)] for shard in shards]))


@parameterized.expand([(seed,) for seed in range(25)])
def test_the_shards_join_into_the_unsharded_quantization(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    storage, world = generator.choice([torch.uint8, torch.bfloat16, torch.float32]), generator.randint(1, 7)
    weight = torch.randn(generator.randint(1, 30) * (1 if storage is torch.uint8 else 8), generator.randint(1, 99))
    if weight.numel() % 2:
        require("bitsandbytes>=0.50")  # Older CPU kernels cannot pack an odd number of values.
    source = stored({"weight": weight})
    settings = {"quant_type": generator.choice(["nf4", "fp4"]), "quant_storage": storage, "compress_statistics": False}
    settings["blocksize"] = generator.choice([64, 128])
    packed, rows = [], []
    for rank in range(world):
        reader = Reader(CPU)
        placement = Placement(ShardGroup(rank, world, CPU, CPU))
        reader.pipeline.piece_bytes = 4 * generator.randint(1, 500)
        packed.append(Bnb4Bit().read(Request(reader, placement, None, Params4bit(**settings), source, torch.bfloat16)))
        # These ranks have no process group, so there is nothing to all-gather.
        reader.when_gathered = lambda shard, consume: consume(new_sharded_parameter(shard))
        rows.append(Bnb8Bit().read(Request(reader, placement, None, None, source, torch.bfloat16)))
        reader.finish()
    unsharded = Params4bit(weight.bfloat16(), **settings).to(CPU)
    assert joined(packed).equal(as_bytes(unsharded))
    assert joined(part.quant_state.absmax for part in packed).equal(as_bytes(unsharded.quant_state.absmax))
    unsharded = Int8Params(weight.bfloat16(), requires_grad=False).to(CPU)
    assert joined(rows).equal(as_bytes(unsharded))
    assert joined(part.SCB for part in rows).equal(as_bytes(unsharded.SCB))


def test_fused_experts_read_like_stack_then_cat():
    experts = torch.randn(2, 3, 5, 7)
    index = stored({f"{p}.{e}": experts[p, e].clone() for p in range(2) for e in range(3)})
    fused = fuse_experts([[index[f"{p}.{e}"] for e in range(3)] for p in range(2)])
    part = torch.empty(100)
    fused.read_into(memoryview(as_bytes(part).numpy()), range(30, 130))
    assert fused.shape == (3, 10, 7)
    assert part.equal(torch.cat(list(experts), dim=1).flatten()[30:130])
