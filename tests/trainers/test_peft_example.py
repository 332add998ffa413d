"""peft's `examples/sft/train.py`, unedited. It is in none of peft's packages, so `PEFT_CHECKOUT` names a checkout."""

import os

import pytest

from tests.support.commands import QUANTSHARD

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.skipif(not os.environ.get("PEFT_CHECKOUT"), reason="set PEFT_CHECKOUT to a checkout of peft"),
]


def test_qlora_with_added_tokens_under_zero3(job):
    script = os.path.abspath(os.path.join(os.environ["PEFT_CHECKOUT"], "examples/sft/train.py"))
    job.train(
        f"{QUANTSHARD} run --strict torchrun --nproc-per-node 2 --master-port $PORT {script} --deepspeed zero3.json "
        "--model_name_or_path model --dataset_name data --output_dir out --chat_template_format chatml "
        "--dataset_text_field content --use_peft_lora true --lora_r 1 --lora_target_modules q_proj,v_proj "
        "--use_4bit_quantization true --bnb_4bit_compute_dtype bfloat16 --bnb_4bit_quant_storage_dtype bfloat16 "
        "--bf16 true --per_device_train_batch_size 1 --max_steps 2 --learning_rate 0.01 --optim adamw_torch "
        f"--use_reentrant true --save_strategy no --report_to none --use_cpu {job.on_cpu}"
    )
