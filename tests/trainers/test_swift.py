"""ms-swift's command line, unedited."""

import pytest

from tests.support.commands import QUANTSHARD

pytest.importorskip("swift.cli")
pytestmark = pytest.mark.trainer

STACKS = "--target_parameters experts.gate_up_proj experts.down_proj"


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("model", None, "--model_type llama --quant_method bnb --quant_bits 4"),
        ("awq", "deeper", "--model_type llama"),
        ("fp8-128", "qwen3_moe", f"--model_type qwen3_moe {STACKS}"),
        ("mxfp4", "wide_gpt_oss", f"--model_type gpt_oss {STACKS}"),
    ],
)
def test_sft_under_zero3(job, name, kind, options):
    job.train(
        f"{QUANTSHARD} run --strict swift sft --model {name} {options} --template default "
        "--dataset data/train.jsonl --output_dir out --torch_dtype bfloat16 "
        "--lora_rank 1 --target_modules q_proj v_proj --deepspeed zero3.json --max_steps 2 --learning_rate 0.01 "
        "--gradient_accumulation_steps 1 --optim adamw_torch --report_to none --check_model false "
        f"--dataloader_num_workers 0 --use_cpu {job.on_cpu}",
        size=kind and job.published(name, kind),
        NPROC_PER_NODE="2",
        USE_HF="1",
        MODELSCOPE_CACHE=str(job.folder / "cache"),
    )
