"""The loader's diffs in the scenarios of the runtime loader: other checkpoints, scripts, and trouble on one rank."""

import contextlib
import datetime
import functools
import shutil

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from safetensors.torch import load_file, save_file

from tests.distributed.test_before_engine import outcome, train_edited
from tests.distributed.test_rank_failures import RunsOutOfMemory
from tests.support import fsdp, jobs, merged, scripts, zero3
from tests.support.checkpoints import checkpoint, prequantized
from tests.support.checks import assert_trains_alike
from tests.support.memory import is_shard
from tests.support.ranks import WAYS, ranks, scratch

pytestmark = pytest.mark.skipif(
    "diff" not in WAYS or not merged.has("zero3_partition_on_load"), reason="needs the loader's diffs alone"
)
SCRIPTS = {**scripts.LOOKS, **scripts.READS, **scripts.EDITS}
if jobs.DEVICE == "cpu":  # They hand a parameter's own memory to another library. From a GPU they make a copy first.
    del SCRIPTS["requantize"], SCRIPTS["safetensors"]
else:  # It raises, as a share does not fill its storage.
    del SCRIPTS["save_model"]


def load_both(path, **settings):
    reference = zero3.cast_as_configured(jobs.load(path, **settings))
    expected = jobs.bits_of(jobs.load(path, **settings))
    with zero3.configured() as config, torch.no_grad():
        import deepspeed

        model = jobs.load(path, **settings)
        assert all(is_shard(parameter) for parameter in model.parameters() if parameter.ndim > 1)
        assert jobs.bits_of(model) == expected
        engine = deepspeed.initialize(model=jobs.load(path, **settings), config=config)[0]
        assert engine(**jobs.batch()).loss.item() == reference(**jobs.batch()).loss.item()


@parameterized.expand(
    [
        ("odd", {"storage": "uint8"}),
        ("odd", {"double": True, "storage": "uint8"}),
        ("odd", {"bits": 8}),
        ("tied", {}),
        ("gpt2", {}),
        ("t5", {"auto": "AutoModelForSeq2SeqLM"}),
        ("mixtral", {}),
        ("remote", {"trust_remote_code": True}),
        ("bin", {}),
        ("prequantized", {"double": True, "storage": "uint8"}),
        ("prequantized", {"bits": 8}),
    ]
)
def test_three_ranks_get_the_bits_of_an_unsharded_load(kind, settings):
    if kind == "prequantized":
        path, settings = prequantized(**settings), {"bits": None}
    else:
        path = checkpoint("tied", "bin") if kind == "bin" else checkpoint(kind)
    ranks("diff", 3).run(load_both, path, **settings)


def run_scripts(path):
    outcomes = {}
    for name, script in SCRIPTS.items():
        for context in (contextlib.nullcontext(), zero3.configured()):
            with context:
                model = jobs.load(path, double=True, storage="uint8")
                outcomes.setdefault(name, []).append((outcome(script, model), jobs.bits_of(model)))
    return outcomes


@functools.cache
def script_outcomes():
    return ranks("diff").run(run_scripts, checkpoint())


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_before_the_engine_gives_stocks_result_and_weights(name):
    for expected, result in (rank[name] for rank in script_outcomes()):
        assert not str(expected[0]).startswith("raised"), expected[0]
        assert result == expected


@parameterized.expand([("zero3", "keep_some_rows"), ("fsdp1", "wrap_in_a_new_parameter"), ("fsdp2", "transpose")])
def test_the_engine_takes_what_a_script_has_left(engine, name):
    assert_trains_alike(ranks("diff").run(train_edited, checkpoint(), engine, name))


@contextlib.contextmanager
def impatient():
    from transformers.integrations import sharded_loading

    store, seconds = dist.distributed_c10d._get_default_store(), datetime.timedelta(seconds=2)
    before = store.timeout, sharded_loading.LOADING_TIMEOUT
    store.set_timeout(seconds)
    sharded_loading.LOADING_TIMEOUT = seconds
    try:
        yield
    finally:
        store.set_timeout(before[0])
        sharded_loading.LOADING_TIMEOUT = before[1]


def load_alone_then_read_alone(path):
    fsdp.configure(2)
    with impatient():
        is_whole = jobs.on_rank0(lambda: not any(map(is_shard, jobs.load(path).parameters())))
    weight = (model := jobs.load(path)).lm_head.weight
    with impatient():
        error = jobs.on_rank0(outcome, lambda model, weight: weight.sum(), model)
    return is_whole, error, is_shard(weight), weight.float().sum().item()


def test_one_rank_alone_loads_whole_and_cannot_read_a_share():
    first, second = ranks("diff").run(load_alone_then_read_alone, checkpoint())
    assert first[0] and "not all ranks came to read lm_head.weight" in first[1]
    assert first[2:] == second[2:] and first[2]


def run_out_of_memory_on_rank_1(path):
    fsdp.configure(2)
    with RunsOutOfMemory() if dist.get_rank() == 1 else contextlib.nullcontext():
        jobs.load(path)


def test_a_failure_on_one_rank_ends_every_ranks_load():
    other, own = ranks("diff").errors(run_out_of_memory_on_rank_1, checkpoint(), seconds=60)
    assert "Rank 1 failed to load the model" in other and "alloc" in own


def loads_whole(paths):
    fsdp.configure(2)
    return not any(map(is_shard, jobs.load(paths[dist.get_rank()]).parameters()))


def test_two_fine_tunes_are_not_mixed():
    other = shutil.copytree(checkpoint(), f"{scratch()}/other")
    tensors = load_file(f"{checkpoint()}/model.safetensors")
    tuned = {key: value * 2 if "q_proj" in key else value for key, value in tensors.items()}
    save_file(tuned, f"{other}/model.safetensors", {"format": "pt"})
    assert ranks("diff").run(loads_whole, [checkpoint(), other]) == [True, True]


def edit_on_rank_0(path):
    import deepspeed

    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path))
        with deepspeed.zero.GatheredParameters(weight := model.lm_head.weight, modifier_rank=0):
            if dist.get_rank() == 0:
                weight.data[-2:] = weight.data[0]
        assert is_shard(model.get_input_embeddings().weight)
        zero3.initialize(model, config)
    with jobs.gathered([weight]):
        return weight[-1].equal(weight[0])


def test_one_rank_may_edit_alone_inside_gathered_parameters():
    assert ranks("diff").run(edit_on_rank_0, checkpoint(), seconds=60) == [True, True]


def save_before_the_engine(path, folder, options):
    with zero3.configured():
        model = jobs.add_lora(jobs.load(path), **options)
        model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    jobs.on_rank0(jobs.add_lora(jobs.load(path), **options).save_pretrained, f"{folder}/whole")


@parameterized.expand([({"modules_to_save": ["lm_head"]},), ({"target_modules": ["embed_tokens"]},)])
def test_an_adapter_with_base_weights_is_saved_before_the_engine(options):
    ranks("diff").run(save_before_the_engine, checkpoint(), folder := scratch(), options, seconds=60)
    saved, whole = (load_file(f"{each}/adapter_model.safetensors") for each in (folder, f"{folder}/whole"))
    torch.testing.assert_close(saved, whole, rtol=0, atol=0)
