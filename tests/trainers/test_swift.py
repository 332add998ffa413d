"""ms-swift's command line, unedited."""

import pytest

from tests.support.commands import QUANTSHARD

pytest.importorskip("swift.cli")
pytestmark = pytest.mark.trainer


def test_sft_under_zero3(job):
    job.train(
        f"{QUANTSHARD} run --strict swift sft --model model --model_type llama --template default "
        "--dataset data/train.jsonl --output_dir out --quant_method bnb --quant_bits 4 --torch_dtype bfloat16 "
        "--lora_rank 1 --target_modules q_proj v_proj --deepspeed zero3.json --max_steps 2 --learning_rate 0.01 "
        "--gradient_accumulation_steps 1 --optim adamw_torch --report_to none --check_model false "
        f"--dataloader_num_workers 0 --use_cpu {job.on_cpu}",
        NPROC_PER_NODE="2",
        USE_HF="1",
        MODELSCOPE_CACHE=str(job.folder / "cache"),
    )
