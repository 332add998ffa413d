"""https://github.com/huggingface/peft/issues/2415: under ZeRO-3, Trainer saves an adapter without added tokens."""

import pytest
import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.support import adapters, trainers
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, have, ranks, require, scratch, shows_fault

pytest.importorskip("deepspeed")


def train_and_save(path, folder):
    args = trainers.arguments("zero3", folder, max_steps=1)
    trainer = trainers.trainer(adapters.build(path, "added_tokens"), args)
    trainer.train()
    trainer.save_model()
    torch.distributed.barrier()


@parameterized.expand(each_way())
def test_added_tokens_are_saved(way):
    require("peft>=0.13")  # Older ones notice a resize only for a model from the hub.
    folder = scratch()
    ranks(way).run(train_and_save, checkpoint(), folder)
    saved = load_file(f"{folder}/adapter_model.safetensors")
    embeddings = [value for key, value in saved.items() if "lora_" not in key]
    if shows_fault(way, "trainer_save_adapter") and have("transformers>=5"):
        assert (len(saved), embeddings) == (8, [])
    else:
        assert len(saved) == 10 and all((value[-4:] == 0.5).all() for value in embeddings)
