"""State dicts and checkpoints of a quantized model under FSDP1 and FSDP2."""

import pytest
import torch
from parameterized import parameterized

from tests.support import formats, fsdp, jobs
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, scratch

VERSIONS = [1, 2]


@pytest.fixture(autouse=True)
def accelerate_has_fsdp2():
    require("accelerate>=1.6")


def save_base(path, folder, version):
    accelerator = fsdp.accelerator(version)
    model = jobs.load(path, storage="uint8")
    prepared = (
        fsdp.prepare(accelerator, model)[0] if version == 2 else accelerator.prepare(model.requires_grad_(False))
    )
    with pytest.raises(ValueError, match="get_state_dict"):
        model.save_pretrained(folder)
    state_dict = accelerator.get_state_dict(prepared)
    jobs.on_rank0(model.save_pretrained, folder, state_dict=state_dict)


def opens_alike(path, folder):
    return jobs.bits_of(jobs.load(folder, bits=None)) == jobs.bits_of(jobs.load(path, storage="uint8"))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_base_opens_in_stock_transformers(version):
    folder = scratch()
    ranks().run(save_base, checkpoint("odd"), folder, version)
    assert ranks("stock").run(opens_alike, checkpoint("odd"), folder) == [True] * 2


def save_and_load_state(path, folder, version, **options):
    accelerator = fsdp.accelerator(version, **options)
    model, optimizer = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path, storage="uint8")), torch.optim.AdamW)
    jobs.train_plainly(model, 1, optimizer)
    accelerator.save_state(folder)
    continued = jobs.train_plainly(model, 2, optimizer)
    accelerator.load_state(folder)
    return jobs.train_plainly(model, 2, optimizer) == continued


@cases(
    "name, version, options",
    fast=[
        (None, 1, {}),
        (None, 2, {"state_dict_type": "FULL_STATE_DICT"}),
        ("gptq", 2, {"state_dict_type": "SHARDED_STATE_DICT"}),
    ],
    slow=[
        ("gptq", 1, {}),
        ("gptq", 2, {"state_dict_type": "FULL_STATE_DICT"}),
        (None, 2, {"state_dict_type": "SHARDED_STATE_DICT"}),
    ],
)
def test_accelerate_resumes_from_its_own_state(name, version, options):
    path = formats.published(name) if name else checkpoint()
    assert ranks().run(save_and_load_state, path, scratch(), version, **options) == [True] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "gptq"])
def test_accelerate_resumes_fsdp1_with_original_parameters(name):
    path = formats.published(name) if name else checkpoint()
    assert ranks().run(save_and_load_state, path, scratch(), 1, use_orig_params=True) == [True] * 2


def fsdp1_state_dict(path, **options):
    from torch.distributed.fsdp import FullStateDictConfig, StateDictType

    expected = jobs.bits_of(jobs.add_lora(jobs.load(path, storage="uint8")))
    accelerator = fsdp.accelerator(1, **options)
    model, _ = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path, storage="uint8")))
    loss = jobs.loss_of(model)
    loss.backward()
    with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig()):
        state_dict = model.state_dict()
        model.load_state_dict(state_dict)
    assert jobs.loss_of(model) == loss
    saved = {key: jobs.digest(value) for key, value in state_dict.items()}
    assert saved == {key: value for key, value in expected.items() if key.endswith("weight") or key in saved}


@parameterized.expand([(False,), (True,)])
def test_fsdp1_state_dicts_have_upstreams_keys_and_dtypes(use_orig_params):
    ranks().run(fsdp1_state_dict, checkpoint("odd"), use_orig_params=use_orig_params)
