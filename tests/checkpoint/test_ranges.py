"""Seeded property tests of the slice arithmetic, and of the reader that applies it."""

import random

import torch
from bitsandbytes.nn import Int8Params, Params4bit
from parameterized import parameterized
from safetensors.torch import save_file

from quantshard import ranges
from quantshard.checkpoint.reader import Reader, Request
from quantshard.checkpoint.stored_tensor import fuse_experts, index_files
from quantshard.distributed.parameter import local_shard, new_sharded_parameter
from quantshard.distributed.shard import Placement, ShardGroup, as_bytes
from quantshard.formats.bnb_4bit import Bnb4Bit
from quantshard.formats.bnb_8bit import Bnb8Bit
from tests.support.ranks import require, scratch

CPU = torch.device("cpu")


@parameterized.expand([(seed,) for seed in range(3)])
def test_chunks_tile_the_tensor_as_the_engines_cut_it(seed):
    generator = random.Random(seed)
    for _ in range(300):
        rows, row, world = generator.randint(1, 40), generator.randint(1, 9), generator.randint(1, 17)
        numel = rows * row
        flat = [ranges.owned(numel, ranges.chunk_length(numel, world), rank) for rank in range(world)]
        assert [index for span in flat for index in span] == list(range(numel))
        assert len(flat[0]) == (numel + -numel % world) // world
        by_rows = [ranges.owned(numel, ranges.chunk_length(numel, world, row), rank) for rank in range(world)]
        chunks = torch.arange(numel).view(rows, row).chunk(world)
        assert [list(span) for span in by_rows if span] == [chunk.flatten().tolist() for chunk in chunks]


@parameterized.expand([(seed,) for seed in range(3)])
def test_the_blocks_cover_bytes_and_scales_with_none_to_spare(seed):
    generator = random.Random(seed)
    for _ in range(300):
        size, block, world = generator.randint(1, 3000), generator.randint(1, 64), generator.randint(1, 9)
        count, rank = ranges.ceil_div(size, block), generator.randrange(world)
        data = ranges.owned(size, ranges.chunk_length(size, world), rank)
        scales = ranges.owned(count, ranges.chunk_length(count, world), rank)
        needed = {index // block for index in data} | set(scales)
        blocks = ranges.blocks_to_quantize(data, block, scales)
        assert list(blocks) == (list(range(min(needed), max(needed) + 1)) if needed else [])
        assert [index for piece in ranges.pieces(blocks, generator.randint(1, 7)) for index in piece] == list(blocks)


def stored(tensors):
    path = f"{scratch()}/model.safetensors"
    save_file(tensors, path)
    return index_files([path])


def joined(tensors):
    shares = [local_shard(tensor) for tensor in tensors]
    return as_bytes(torch.cat([share.local[: len(share.span)] for share in shares]))


@parameterized.expand([(seed,) for seed in range(25)])
def test_shares_join_into_the_whole_quantization(seed):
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
        reader.when_gathered = lambda share, consume: consume(
            new_sharded_parameter(share)
        )  # These ranks cannot exchange.
        rows.append(Bnb8Bit().read(Request(reader, placement, None, None, source, torch.bfloat16)))
        reader.finish()
    whole = Params4bit(weight.bfloat16(), **settings).to(CPU)
    assert joined(packed).equal(as_bytes(whole))
    assert joined(part.quant_state.absmax for part in packed).equal(as_bytes(whole.quant_state.absmax))
    whole = Int8Params(weight.bfloat16(), requires_grad=False).to(CPU)
    assert joined(rows).equal(as_bytes(whole))
    assert joined(part.SCB for part in rows).equal(as_bytes(whole.SCB))


def test_fused_experts_read_like_stack_then_cat():
    experts = torch.randn(2, 3, 5, 7)
    index = stored({f"{p}.{e}": experts[p, e].clone() for p in range(2) for e in range(3)})
    fused = fuse_experts([[index[f"{p}.{e}"] for e in range(3)] for p in range(2)])
    part = torch.empty(100)
    fused.read_into(memoryview(as_bytes(part).numpy()), range(30, 130))
    assert fused.shape == (3, 10, 7)
    assert part.equal(torch.cat(list(experts), dim=1).flatten()[30:130])
