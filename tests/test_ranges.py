"""Seeded property tests of the arithmetic that splits a tensor among ranks."""

import random

import torch
from parameterized import parameterized

from quantshard import ranges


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
