"""https://github.com/deepspeedai/DeepSpeed/issues/3620: saving under ZeRO-3 writes tensors of shape [0]."""

import pytest
import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require_8bit, scratch, shows_fault

pytest.importorskip("deepspeed")


def save(path, folder, adapter, **settings):
    def build():
        model = jobs.load(path, **settings)
        return jobs.add_lora(model) if adapter else model

    jobs.on_rank0(build().save_pretrained, f"{folder}/whole")
    with zero3.configured() as config:
        import deepspeed

        model = build()
        # In a list, as old transformers refuses the engine's `to` on a quantized model.
        deepspeed.initialize(model=torch.nn.ModuleList([model]), config=config)
        model.save_pretrained(f"{folder}/{'sharded' if jobs.dist.get_rank() == 0 else 'other'}")


def saved(folder, name):
    return [
        {key: jobs.digest(value) for key, value in load_file(f"{folder}/{kind}/{name}").items()}
        for kind in ("sharded", "whole")
    ]


@parameterized.expand(each_way(4, None))
def test_an_adapter_is_saved_unsharded(way, bits):
    folder = scratch()
    ranks(way).run(save, checkpoint(), folder, adapter=True, bits=bits)
    sharded, unsharded = saved(folder, "adapter_model.safetensors")
    if shows_fault(way, "save_gathered_adapter"):
        assert all(" [0] " in digest for digest in sharded.values())
    else:
        assert sharded == unsharded


@parameterized.expand(each_way(("llama", 4, False), ("tied", 4, True), ("llama", 8, False)))
def test_a_quantized_base_is_saved_unsharded(way, kind, bits, double):
    require_8bit(bits)
    folder = scratch()
    if shows_fault(way, "save_gathered_model"):
        if (kind, bits) != ("llama", 4):
            pytest.skip("one case shows the symptom")
        ranks(way).run(save, checkpoint(kind), folder, adapter=False)
        sharded, _ = saved(folder, "model.safetensors")
        assert " [0] " in sharded.get("model.norm.weight", " [0] ")  # Some releases drop empty tensors as tied.
    else:
        ranks(way).run(save, checkpoint(kind), folder, adapter=False, bits=bits, double=double)
        sharded, unsharded = saved(folder, "model.safetensors")
        assert sharded == unsharded
