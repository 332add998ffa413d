"""https://github.com/huggingface/transformers/issues/30663: ZeRO-3 does not partition a quantized model on load."""

import contextlib
import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist
from parameterized import parameterized

from tests.support import fsdp, jobs, memory, zero3
from tests.support.checkpoints import checkpoint, for_peaks, prequantized
from tests.support.ranks import each_way, ranks, require_8bit, scratch, shows_fault

pytest.importorskip("deepspeed")


def load_and_measure(path, **settings):
    reference = jobs.load(path, **settings)
    size, expected = memory.model_bytes(reference), jobs.bits_of(reference)
    del reference
    before = memory.live_bytes()
    with zero3.configured(), memory.peak_bytes() as samples:
        model = jobs.load(path, **settings)
    return {
        "partitioned": {hasattr(parameter, "ds_id") for parameter in model.parameters()},
        "sharded": {memory.is_shard(parameter) for parameter in model.parameters() if parameter.ndim > 1},
        "held": (samples[-1] - before) / size,
        "peak": (max(samples) - before) / size,
        "identical": jobs.bits_of(model) == expected,
    }


@parameterized.expand(each_way(4, 8))
def test_each_rank_holds_its_shard(way, bits):
    require_8bit(bits)
    fault = shows_fault(way, "zero3_partition_on_load")
    for load in ranks(way).run(load_and_measure, for_peaks(way, "deeper", bits), bits=bits):
        assert load["identical"]
        assert load["sharded"] == {not fault}
        if way in ("stock", "patched"):  # The diff's shards have none of ZeRO-3's attributes.
            assert load["partitioned"] == {not fault}
        if fault:
            assert load["held"] > 0.9
        else:
            assert load["held"] < 0.55
            assert load["peak"] < 0.9


def run_without_an_engine(path):
    expected = jobs.loss_of(jobs.load(path)).item()
    with zero3.configured(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = jobs.load(path)
        return memory.is_shard(model.lm_head.weight), jobs.loss_of(model).item() == expected


@parameterized.expand(each_way())
def test_a_sharded_model_runs_without_an_engine(way):
    was_sharded = not shows_fault(way, "zero3_partition_on_load")
    assert ranks(way).run(run_without_an_engine, checkpoint()) == [(was_sharded, True)] * 2


def copy_with_other_half_erased(path, rank):
    """A copy of the checkpoint that is only good for the half of each matrix that `rank` owns.

    The ranks take it for the same file, as it has the same name in a hub cache and each tensor's ends stay.
    """
    folder = shutil.copytree(path, Path(scratch()) / "copy")
    data = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for entry in json.loads(data[8:start]).values():
        if len(entry.get("shape", ())) == 2:
            first, last = (start + offset for offset in entry["data_offsets"])
            first, last = first + 512, last - 512
            half = (last - first) // 2
            erased = first + half if rank == 0 else first
            data[erased : erased + half] = bytes(half)
    (blob := folder / "blobs" / ("0" * 64)).parent.mkdir()
    blob.write_bytes(data)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(blob)
    return str(folder)


def load_from_own_copy(path, copies):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(copies[dist.get_rank()]))
        zero3.initialize(model, config)
    return jobs.bits_of(model) == jobs.bits_of(zero3.cast_as_configured(jobs.add_lora(jobs.load(path))))


@parameterized.expand(each_way())
def test_a_rank_needs_only_its_own_bytes(way):
    fault = shows_fault(way, "read_own_share")
    if fault and not shows_fault(way, "zero3_partition_on_load"):
        pytest.skip("a rank then reads the erased half but drops it; the next test counts the bytes")
    copies = [copy_with_other_half_erased(checkpoint(), rank) for rank in range(2)]
    assert ranks(way).run(load_from_own_copy, checkpoint(), copies) == [not fault] * 2


def fraction_of_the_files_read(path, engine, **settings):
    def load():
        with zero3.configured() if engine == "zero3" else contextlib.nullcontext(fsdp.configure(2)):
            jobs.load(path, **settings)

    load()  # Imports read files too.
    with memory.bytes_read(path) as read:
        load()
    return read.total / sum(file.stat().st_size for file in Path(path).glob("*.safetensors"))


@parameterized.expand(
    each_way(
        ("zero3", 2, "wide", {}),
        ("zero3", 3, "wide", {"bits": 8}),
        ("zero3", 2, "wide", {"disable_mmap": True}),
        ("zero3", 3, "prequantized", {"bits": None}),
        ("fsdp", 3, "wide", {"double": True}),
        ("fsdp", 2, "mixtral", {}),
    )
)
def test_each_of_n_ranks_reads_an_nth_of_the_bytes(way, engine, world, kind, settings):
    fault = shows_fault(way, "read_own_share")
    if fault and (engine, world) != ("zero3", 2):
        pytest.skip("two cases show the symptom")
    path = prequantized("wide") if kind == "prequantized" else checkpoint(kind)
    for fraction in ranks(way, world).run(fraction_of_the_files_read, path, engine, **settings):
        assert fraction > 0.95 if fault else fraction == pytest.approx(1 / world, abs=0.06), fraction
