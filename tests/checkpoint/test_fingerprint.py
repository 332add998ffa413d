"""A fingerprint is stored in saved adapters, so it must stay what docs/saving.md describes."""

import struct
import zlib

import pytest
import torch

from quantshard.checkpoint.fingerprint import fingerprint


@pytest.mark.parametrize("size, count", [(5, 5), (100, 16), (12_800, 100), (200_000, 1024)])
def test_the_checksum_is_that_of_the_first_values(size, count):
    expected = {"shape": [size], "is_float": False, "crc32": zlib.crc32(struct.pack(f"<{count}i", *range(count)))}
    assert fingerprint({"codes": torch.arange(size, dtype=torch.int32)}) == {"codes": expected}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_floats_count_as_bfloat16(dtype):
    found = fingerprint({"weight": torch.tensor([[1.0, -2.0]], dtype=dtype)})
    assert found == {"weight": {"shape": [1, 2], "is_float": True, "crc32": zlib.crc32(b"\x80\x3f\x00\xc0")}}


def test_a_large_model_is_sampled_from_its_first_layer_to_its_last():
    keys = [f"layers.{layer}.experts.{expert}.weight" for layer in range(15) for expert in range(12)]
    found = fingerprint(dict.fromkeys(keys, torch.ones(4)))
    assert found.keys() == {f"layers.{layer}.experts.0.weight" for layer in range(0, 15, 2)}
