"""https://github.com/huggingface/trl/issues/3466: GRPO's weight sync to vLLM does not work with a quantized model."""

from parameterized import parameterized
from safetensors.torch import load_file

from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault
from tests.support.vllm_recorder import grpo


@parameterized.expand(each_way())
def test_vllm_gets_matrices_under_fsdp2(way):
    require("trl>=1.20", "bitsandbytes")
    arguments = grpo, "fsdp2", checkpoint(), (folder := scratch())
    if shows_fault(way, "sync_quantized_policy"):
        errors = ranks(way).errors(*arguments, steps=1)
        assert all("broadcast" in error for error in errors), errors
    else:
        ranks(way).run(*arguments, steps=1)
        sent, stored = load_file(f"{folder}/rank0/0/sent.safetensors"), load_file(f"{checkpoint()}/model.safetensors")
        assert {key: each.shape for key, each in sent.items()} == {key: each.shape for key, each in stored.items()}
