"""Which hooks are installed, in which order, and what happens if one cannot be."""

import contextlib
import dataclasses
import importlib
import sys
import types
import warnings

import pytest

import quantshard
from quantshard.loading import from_pretrained, whole_loads
from quantshard.patching import Hook, patcher, registry, requirements
from quantshard.patching.libraries import LIBRARIES
from tests.support import commands
from tests.support.ranks import ROOT, require

MOVED = Hook("transformers.modeling_utils:moved_away", lambda proceed: proceed())


@pytest.fixture(autouse=True)
def unpatched():
    yield
    quantshard.remove_patches()


def edit_patch(monkeypatch, patch_id, **changes):
    patch = registry.all_patches()[patch_id]
    monkeypatch.setattr(importlib.import_module(patch.module), "PATCH", dataclasses.replace(patch, **changes))


def apply_and_listen(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantshard.apply_patches(**options)
    messages = [str(each.message) for each in caught]
    return [each for each in messages if each.startswith("quantshard") and "needs transformers>=5" not in each]


def test_every_hook_fits_these_releases():
    assert apply_and_listen(quantize_experts=True, strict=True) == []


@pytest.mark.parametrize("owner", ["no patch", "a group", "optional", "required"])
def test_a_hook_that_cannot_be_installed_warns_and_in_strict_mode_raises(monkeypatch, owner):
    patch = registry.all_patches()["save_gathered_model"]
    if owner == "no patch":
        monkeypatch.setattr(whole_loads, "HOOKS", (*whole_loads.HOOKS, MOVED))
    elif owner == "a group":
        monkeypatch.setattr(from_pretrained, "RENDEZVOUS_HOOKS", (*from_pretrained.RENDEZVOUS_HOOKS, MOVED))
    else:
        hook = dataclasses.replace(MOVED, required=owner == "required")
        edit_patch(monkeypatch, patch.id, hooks=(*patch.hooks, hook))
    cause = f"{MOVED.target} does not exist"
    with pytest.raises(quantshard.UnsupportedSetupError, match=f"strict mode: .*{cause}"):
        quantshard.apply_patches(strict=True)
    assert not patcher._installed
    (warning,) = apply_and_listen()
    assert cause in warning
    assert quantshard.status()[patch.id].state == ("incompatible" if owner == "required" else "applied")


def test_a_library_that_fails_to_import_does_not_stop_a_strict_job_on_another_engine(monkeypatch):
    require("deepspeed")
    for name in [*(each for each in sys.modules if each.startswith("deepspeed.")), "deepspeed"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert any("zero3_partition_on_load is not applied" in each for each in apply_and_listen(strict=True))
    states = quantshard.status()
    assert (states["keep_packed_bytes"].state, states["fsdp_shard_on_load"].state) == ("unavailable", "applied")


@pytest.mark.parametrize(
    ("skip", "state", "is_installed"),
    [
        ([], "upstream", True),
        (["shard_quantized_checkpoints"], "upstream", False),
        (["merge_sharded_adapter"], "skipped", False),
    ],
)
def test_a_feature_has_the_hooks_of_a_landed_patch_but_not_of_a_skipped_one(monkeypatch, skip, state, is_installed):
    require("transformers>=5")
    edit_patch(monkeypatch, "merge_sharded_adapter", landed=("peft:PeftModel",))
    assert quantshard.apply_patches(skip=skip)["merge_sharded_adapter"].state == state
    assert (registry.all_patches()["merge_sharded_adapter"].hooks[0] in patcher._installed) == is_installed
    assert patcher.is_applied("merge_sharded_adapter") == is_installed


def test_a_feature_lists_no_hook_that_depends_on_a_third_patch():
    """`shared_hooks` replaces `beside`, so such a hook would lose its condition."""
    patches = registry.all_patches()
    listed = {hook.beside for patch in patches.values() for hook in patch.hooks if registry.is_shared(hook, patches)}
    assert listed and not any(hook.beside for patch_id in listed for hook in patches[patch_id].hooks)


def test_the_wrappers_of_preprocess_model_are_nested_in_the_declared_order():
    require("transformers>=5", "bitsandbytes")
    quantshard.apply_patches(quantize_experts=True)
    modules = [
        registry.wrapper_module(hook) for hook in patcher._installed if hook.target == from_pretrained.PREPROCESS
    ]
    declared = [
        name for name in registry.PREPROCESS_ORDER if requirements.is_installed("trl") or "trl_ext" not in name
    ]
    assert list(dict.fromkeys(modules)) == declared
    assert modules == sorted(modules, key=registry.PREPROCESS_ORDER.index)


def test_a_patch_is_filed_under_torch_if_it_hooks_only_torch():
    for patch in registry.all_patches().values():
        hooks_only_torch = all(hook.target.startswith(("torch.", "torch:")) for hook in patch.hooks)
        assert hooks_only_torch == (patch.library == "torch"), patch.id
    assert set(LIBRARIES) == requirements.OLDEST.keys() == {path.name[:-4] for path in ROOT.glob("*_ext")}


def test_under_run_importing_torch_alone_starts_no_patching(tmp_path):
    code = "import sys, torch.distributed.fsdp; print(*sys.modules)"
    modules = commands.run(f'{commands.QUANTSHARD} run python -c "{code}"', tmp_path).stdout.split()
    assert "quantshard.patching.import_hook" in modules
    assert {"quantshard.patching.activation", "torch_ext", *LIBRARIES} & set(modules) == {"torch"}


@pytest.mark.slow
def test_apply_patches_imports_no_trainer_and_hooks_it_when_the_program_does(tmp_path):
    require("trl>=1.20")
    (tmp_path / "job.py").write_text(
        "import sys, quantshard\n"
        "quantshard.apply_patches()\n"
        "assert 'trl' not in sys.modules\n"
        "from trl import SFTTrainer\n"
        "assert 'trl.generation.vllm_generation' not in sys.modules\n"
        "print(SFTTrainer.__init__.__code__.co_filename)\n"
    )
    assert commands.run("python job.py", tmp_path).stdout.splitlines()[-1] == patcher.__file__


@pytest.mark.parametrize("fails", [False, True])
def test_postponed_calls_are_made_after_the_block_unless_it_raises(fails):
    events = []
    owner = types.SimpleNamespace(upload=lambda name, *, suffix: events.append(name + suffix))
    with contextlib.suppress(OSError), patcher.postponing(owner, "upload"):
        owner.upload("up", suffix="load")
        events.append("save")
        if fails:
            raise OSError
    assert events == (["save"] if fails else ["save", "upload"])
