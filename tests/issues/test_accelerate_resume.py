"""Optimizer state and prompt encoders under FSDP. The drafts link the reports that are known."""

import peft
import pytest
import torch
from parameterized import parameterized

from tests.support import adapters, fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, require_engine, scratch, shows_fault


def sharded(version):
    return fsdp.accelerator(version, efficient=False, state_dict_type="SHARDED_STATE_DICT")


def prepared(accelerator, path, kind, seed=0):
    accelerator.free_memory()
    model = jobs.load(path, bits=None, dtype="float32")
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, adapters.CONFIGS[kind]())
    return fsdp.prepare(accelerator, model, torch.optim.Adam)


def continued_and_resumed(path, folder, version):
    accelerator = sharded(version)
    model, optimizer = prepared(accelerator, path, "lora")
    jobs.train_plainly(model, 1, optimizer)
    accelerator.save_state(folder)
    continued = jobs.train_plainly(model, 2, optimizer)
    model, optimizer = prepared(accelerator, path, "lora", seed=1)
    accelerator.load_state(folder)
    return continued, jobs.train_plainly(model, 2, optimizer)


@parameterized.expand(each_way(1, 2))
def test_adams_state_comes_back_from_a_sharded_state_dict(way, version):
    require_engine(f"fsdp{version}")
    require("accelerate<1.13" if version == 2 else "accelerate")
    continued, resumed = ranks(way).run(continued_and_resumed, checkpoint(), scratch(), version)[0]
    if shows_fault(way, "fsdp_load_optimizer"):
        assert resumed[0] == continued[0] and resumed[1] != pytest.approx(continued[1], abs=1e-3)
    else:
        assert resumed == continued


def saved_and_loaded(path, folder):
    from accelerate.utils import load_fsdp_model, save_fsdp_model

    accelerator, losses = sharded(2), []
    for seed, save_or_load in enumerate((save_fsdp_model, load_fsdp_model)):
        model, _ = prepared(accelerator, path, "p_tuning_mlp", seed)
        save_or_load(accelerator.state.fsdp_plugin, accelerator, model, folder, adapter_only=True)
        losses.append(jobs.loss_of(model).item())
    return losses


@parameterized.expand(each_way())
def test_a_prompt_encoder_comes_back_under_fsdp2(way):
    require_engine("fsdp2")
    if shows_fault(way, "fsdp_checkpoint_adapter"):
        assert all("DTensor" in error for error in ranks(way).errors(saved_and_loaded, checkpoint(), scratch()))
    else:
        saved, loaded = ranks(way).run(saved_and_loaded, checkpoint(), scratch())[0]
        assert loaded == saved


def train_an_lstm(path):
    def build():
        model = jobs.load(path, bits=None, dtype="float32").to(jobs.DEVICE)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, adapters.CONFIGS["p_tuning"]())
        for name, parameter in model.named_parameters():  # So that the loss moves only if the LSTM's weights do.
            parameter.requires_grad_("lstm_head" in name)
        return model

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        accelerator = fsdp.accelerator(2, efficient=False)
        reference = build()
        expected = jobs.train_plainly(reference, 3, torch.optim.Adam(jobs.trainable(reference), lr=0.05))
        model, optimizer = fsdp.prepare(accelerator, build(), torch.optim.Adam)
        return jobs.train_plainly(model, 3, optimizer), expected


@parameterized.expand(each_way())
@pytest.mark.gpu
def test_fsdp2_trains_an_lstm(way):
    if not torch.cuda.is_available():
        pytest.skip("only cuDNN moves an LSTM's weights")  # Other tests call this one, whatever its marks.
    require_engine("fsdp2")
    losses, expected = ranks(way).run(train_an_lstm, checkpoint())[0]
    assert expected[-1] < expected[0] - 0.05
    if shows_fault(way, "fsdp2_rnn_weights"):
        assert losses == pytest.approx([expected[0]] * 3, abs=1e-4)
    else:
        assert losses == pytest.approx(expected, abs=5e-3)


def weight_after_an_offloaded_state_dict():
    """The weight's device, and the bytes of storage that it keeps alive."""
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    layer = torch.nn.Embedding(8, 8)
    model = FSDP(layer, device_id=torch.device(jobs.DEVICE))
    with FSDP.summon_full_params(model, writeback=False, offload_to_cpu=True):
        pass
    return layer.weight.device.type, layer.weight.untyped_storage().nbytes()


@parameterized.expand(each_way())
def test_fsdp1_drops_its_cpu_copy(way):
    expected = ("cpu", 256) if shows_fault(way, "fsdp1_views_after_offload") else (jobs.DEVICE, 0)
    assert ranks(way).run(weight_after_an_offloaded_state_dict) == [expected] * 2
