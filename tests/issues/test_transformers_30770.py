"""https://github.com/huggingface/transformers/issues/30770: fp16 storage, bf16 training, and no device_map."""

import itertools
import warnings

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import WAYS, each_way, ranks, shows_fault

pytest.importorskip("deepspeed")


def load_with_map(path, device_map):
    with zero3.configured(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = jobs.load(path, device_map=device_map)
    return {parameter.device.type for parameter in model.parameters()}


@parameterized.expand(each_way("own", "auto"))
def test_a_device_map_that_means_this_rank_is_accepted(way, kind):
    device_map = {"": jobs.DEVICE} if kind == "own" else "auto"
    if shows_fault(way, "quantize_on_own_device"):
        for error in ranks(way).errors(load_with_map, checkpoint(), device_map):
            assert "Zero-3 is not compatible" in error
    else:
        assert ranks(way).run(load_with_map, checkpoint(), device_map) == [{jobs.DEVICE}] * 2


def train(path, storage, dtype):
    def build():
        return jobs.add_lora(jobs.load(path, storage=storage, dtype=dtype), dtype)

    return zero3.train_both(build, dtype)


@parameterized.expand(each_way())
def test_fp16_storage_survives_bf16_training(way):
    # A sharded load would hide the fault, as it guards its own weights.
    outcomes = ranks(way).run(
        train, checkpoint(), "float16", "bfloat16", patches={"skip": ["zero3_partition_on_load"]}
    )
    if shows_fault(way, "keep_packed_bytes"):
        assert all(losses[0] != pytest.approx(reference[0], abs=0.01) for losses, reference in outcomes)
    else:
        assert_trains_alike(outcomes)


@cases(
    "skip, storage, dtype",
    fast=[
        ((), "float32", "bfloat16"),
        ((), "bfloat16", "float32"),
        (("zero3_partition_on_load",), "uint8", "bfloat16"),
    ],
    among=itertools.product(
        [(), ("zero3_partition_on_load",)],
        ["uint8", "float16", "bfloat16", "float32"],
        ["bfloat16", "float16", "float32"],
    ),
)
def test_every_pairing_of_storage_and_training_dtype(skip, storage, dtype):
    if "patched" not in WAYS:
        pytest.skip("selects runtime patches")
    if dtype == "float16" and not torch.cuda.is_available():
        pytest.skip("DeepSpeed's fp16 needs a GPU")
    assert_trains_alike(ranks().run(train, checkpoint(), storage, dtype, patches={"skip": skip}))
