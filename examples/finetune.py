"""QLoRA through Trainer, sharded by ZeRO-3 or FSDP, on the text of Python's built-in help.

torchrun --nproc-per-node 2 examples/finetune.py --deepspeed examples/zero3.json
accelerate launch --config_file examples/fsdp2.yaml examples/finetune.py
"""

import quantshard

quantshard.apply_patches()

import argparse
import warnings
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments, set_seed

warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls, in every step.

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--deepspeed")
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--output", default="outputs/adapter")
parser.add_argument("--local_rank")
options = parser.parse_args()

on_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpu else torch.float32  # Most CPUs emulate bf16, slowly.

# The arguments come first: they tell from_pretrained which engine is in use.
arguments = TrainingArguments(
    options.output,
    deepspeed=options.deepspeed,
    max_steps=options.steps,
    per_device_train_batch_size=1,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    optim="adamw_torch",
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=4,
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, quantization_config=quantization)
set_seed(0)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

tokens = AutoTokenizer.from_pretrained(options.model)(topics["with"] + topics["try"])["input_ids"]
rows = [{"input_ids": tokens[at : at + 64], "labels": tokens[at : at + 64]} for at in range(0, 8 * 64, 64)]

trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
