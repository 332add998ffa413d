"""No report is known: with disk offload, peft writes its renamed weights over the base model's own files."""

import contextlib
import shutil
from pathlib import Path

import peft
import torch
import transformers as tf
from parameterized import parameterized

from tests.support import jobs
from tests.support.checkpoints import checkpoint
from tests.support.failures import contents
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


@torch.no_grad()
def load_with_disk_offload(path, folder):
    """Whether the base's files are unchanged, and the loss with and without offloading."""
    unsharded = jobs.add_lora(tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), "float32")
    unsharded.save_pretrained(f"{folder}/adapter")
    shutil.copytree(path, Path(folder, "base"))
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places["model.layers.1"] = "disk"
    with_adapter = {f"base_model.model.{name}": place for name, place in places.items()}
    inputs = {key: value.cpu() for key, value in jobs.batch().items()}
    with contextlib.chdir(folder):
        base = tf.AutoModelForCausalLM.from_pretrained(
            "base", dtype=torch.float32, device_map=places, offload_folder="offload"
        )
        model = peft.PeftModel.from_pretrained(
            base, "adapter", torch_device="cpu", device_map=with_adapter, offload_folder="offload"
        )
        return contents("base") == contents(path), model(**inputs).loss.item(), unsharded(**inputs).loss.item()


@parameterized.expand(each_way())
def test_the_base_is_not_overwritten(way):
    require("transformers>=5")
    (is_kept, loss, expected), _ = ranks(way).run(jobs.on_rank0, load_with_disk_offload, checkpoint(), scratch())
    assert is_kept != shows_fault(way, "offload_keep_base")
    assert abs(loss - expected) < 1e-4
