"""What holds for every patch: how it goes in, comes out, and reports itself."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
import warnings

import pytest
from parameterized import parameterized

import quantshard
from quantshard.distributed.devices import own_gpu_index
from quantshard.patching import Hook, patcher, registry, requirements

PATCHES = registry.all_patches()
VERSIONS = requirements.installed_versions()
NEEDED = [patch for patch in PATCHES.values() if requirements.rule_out(patch, VERSIONS) is None]


@pytest.fixture(autouse=True)
def unpatched():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "quantshard: read_own_share")
        yield
    quantshard.remove_patches()


def attributes():
    hooks = (h for patch in NEEDED for h in patch.hooks if not h.when or requirements.satisfied(h.when, VERSIONS))
    hooks = [hook for hook in hooks if not hook.beside or PATCHES[hook.beside] in NEEDED]
    places = [place for hook in hooks for place in patcher.locate(hook.target)]
    return {(owner, name): (inspect.getattr_static(owner, name), name in vars(owner)) for owner, name in places}


def states():
    return {patch_id: entry.state for patch_id, entry in quantshard.status().items()}


def test_each_needed_patch_applies_on_these_releases():
    quantshard.apply_patches(quantize_experts=True)
    assert {patch_id for patch_id, state in states().items() if state == "applied"} == {patch.id for patch in NEEDED}
    assert all(entry.reason for entry in quantshard.status().values())


def test_hooks_keep_signatures_go_in_once_and_come_out():
    before = attributes()
    quantshard.apply_patches(quantize_experts=True)
    patched = attributes()
    for place, (original, _) in before.items():
        replacement = patched[place][0]
        assert replacement is not original
        assert type(replacement) is type(original) or hasattr(original, "cache_info")
        assert inspect.signature(getattr(replacement, "__func__", replacement)) == inspect.signature(
            getattr(original, "__func__", original)
        )
    quantshard.apply_patches(quantize_experts=True)
    assert attributes() == patched
    quantshard.remove_patches()
    assert attributes() == before
    assert "applied" not in states().values()


def test_removal_leaves_a_later_wrapper_in_place_and_disarms_ours(monkeypatch):
    import transformers.modeling_utils as target

    calls = []
    monkeypatch.setattr(target, "for_this_test", lambda: "stock", raising=False)
    patcher.install([Hook("transformers.modeling_utils:for_this_test", lambda proceed: calls.append(1))])
    ours = target.for_this_test
    theirs = target.for_this_test = lambda: ours()
    quantshard.remove_patches()
    assert target.for_this_test is theirs
    assert (theirs(), calls) == ("stock", [])


def test_importing_changes_nothing_and_loads_no_library():
    code = (
        "import sys, quantshard.patching.registry as c; c.all_patches();"
        "assert not {'transformers', 'deepspeed', 'peft', 'accelerate', 'bitsandbytes'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_brings_dependencies_and_skip_takes_dependents():
    quantshard.apply_patches(only=["fsdp_save_scales"])
    applied = {patch_id for patch_id, state in states().items() if state == "applied"}
    engines = {"fsdp1_packed_weights", "fsdp2_packed_weights"} & {patch.id for patch in NEEDED}
    assert applied == {"fsdp_save_scales", *engines}
    quantshard.remove_patches()
    status = quantshard.apply_patches(skip=["fsdp_save_scales"])
    assert status["fsdp_shard_scales"].reason == "needs fsdp_save_scales, which is skipped"
    assert status["quantize_experts"].state == "skipped"


def test_one_engines_patches_do_not_wait_for_anothers():
    quantshard.apply_patches(skip=["fsdp2_packed_weights", "zero3_partition_on_load"])
    assert {states()[each] for each in ("fsdp_shard_on_load", "fsdp_save_scales", "fsdp_shard_scales")} == {"applied"}


def test_an_unknown_id_is_an_error():
    with pytest.raises(ValueError, match="unknown patch 'typo'"):
        quantshard.apply_patches(skip=["typo"])


@pytest.mark.parametrize("target", ["peft.moved:f", "peft:PeftModel.moved", "peft:PeftModel.save_pretrained"])
def test_a_moved_target_gives_one_warning_and_stock_behaviour(monkeypatch, target):
    import peft

    module = importlib.import_module("peft_ext.save_gathered_adapter")
    hooks = (*module.PATCH.hooks, Hook(target, lambda proceed, renamed: proceed()))
    monkeypatch.setattr(module, "PATCH", dataclasses.replace(module.PATCH, hooks=hooks))
    stock = peft.PeftModel.save_pretrained
    with pytest.raises(quantshard.IncompatiblePatchError, match=r"moved|renamed"):
        quantshard.apply_patches(only=["save_gathered_adapter"])
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            quantshard.apply_patches(skip=["atomic_save_pretrained", "record_base"])  # They wrap the same method.
    assert sum("save_gathered_adapter" in str(warning.message) for warning in caught) == 1
    assert states()["save_gathered_adapter"] == "incompatible"
    assert peft.PeftModel.save_pretrained is stock


@parameterized.expand(
    [
        ("zero3_init_skip", {"transformers": "4.47.0.dev0"}, "upstream"),
        ("zero3_init_skip", {"transformers": "4.40.2"}, "incompatible"),
        ("zero3_init_skip", {"transformers": "4.46.3", "deepspeed": None}, "unavailable"),
        ("release_4bit_weights", {"bitsandbytes": "0.43.1"}, "incompatible"),
        ("fsdp2_packed_weights", {"torch": "2.7.1"}, "incompatible"),
        ("save_gathered_adapter", {"torch": "2.3.1"}, "incompatible"),
    ]
)
def test_versions_give_coarse_bounds(patch_id, versions, state):
    assert requirements.rule_out(PATCHES[patch_id], {**dict.fromkeys(VERSIONS, "99"), **versions})[0] == state


@parameterized.expand([(0, 3, 8, 3), (5, 3, 8, 5), (0, 3, 1, 0), (0, -1, 8, 0)])
def test_which_gpu_is_a_ranks_own(current, local_rank, count, expected):
    assert own_gpu_index(current, local_rank, count) == expected
