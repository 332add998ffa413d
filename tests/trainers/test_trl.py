"""TRL's command line, unedited."""

import pytest

from tests.support.commands import QUANTSHARD

pytest.importorskip("trl.cli")
pytestmark = pytest.mark.trainer

COMMON = (
    "--nproc_per_node 2 --master_port $PORT --model_name_or_path model --output_dir out --dtype bfloat16 --bf16 true "
    "--load_in_4bit --use_peft --lora_r 1 --lora_target_modules q_proj v_proj --optim adamw_torch --max_steps 2 "
    "--learning_rate 0.01 --save_strategy no --report_to none"
)


def test_sft_under_zero3(job):
    job.train(
        f"{QUANTSHARD} run --strict trl sft {COMMON} --dataset_name data --per_device_train_batch_size 1 "
        f"--deepspeed zero3.json --use_cpu {job.on_cpu}"
    )


@pytest.mark.parametrize(
    ("name", "kind", "targets"),
    [
        ("fp8-128", "qwen3_moe", "--lora_target_modules all-linear"),
        ("mxfp4", "wide_gpt_oss", "--lora_target_parameters experts.gate_up_proj experts.down_proj"),
    ],
)
def test_sft_on_published_experts_with_the_default_dropout(job, name, kind, targets):
    options = COMMON.replace("--load_in_4bit ", "").replace("path model", f"path {name}")
    job.train(
        f"{QUANTSHARD} run --strict trl sft {options} {targets} --dataset_name data --per_device_train_batch_size 1 "
        f"--deepspeed zero3.json --use_cpu {job.on_cpu}",
        size=job.published(name, kind),
    )
    assert any(".experts." in key for key in job.adapter_keys())


@pytest.mark.gpu
def test_sft_on_published_experts_under_fsdp2_with_a_paged_optimizer(job):
    (job.folder / "fsdp2.json").write_text('{"version": 2, "cpu_ram_efficient_loading": true}')
    options = COMMON.replace("--load_in_4bit ", "").replace("path model", "path fp8-128")
    job.train(
        f"{QUANTSHARD} run --strict trl sft {options} --lora_target_modules all-linear --dataset_name data "
        "--per_device_train_batch_size 1 --fsdp --fsdp_config fsdp2.json --optim paged_adamw_8bit",
        engine="fsdp2",
        size=job.published("fp8-128", "qwen3_moe"),
    )
    assert any(".experts." in key for key in job.adapter_keys())


def test_grpo_stays_sharded_while_it_generates(job):
    (job.folder / "prompts").mkdir()
    (job.folder / "prompts/train.jsonl").write_text('{"prompt": "5 6 7"}\n' * 16)
    (job.folder / "rewards.py").write_text(
        "def total(completion_ids, **others):\n    return [float(sum(ids)) for ids in completion_ids]\n"
    )
    job.train(
        f"{QUANTSHARD} run --strict trl grpo {COMMON} --dataset_name prompts --reward_funcs rewards.total "
        "--per_device_train_batch_size 2 --num_generations 2 --max_completion_length 3 "
        f"--ds3_gather_for_generation false --deepspeed zero3.json --use_cpu {job.on_cpu}"
    )
