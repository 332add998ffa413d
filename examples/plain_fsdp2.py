"""QLoRA with a hand-written `fully_shard`: no Trainer, and no accelerate config.

torchrun --nproc-per-node 2 examples/plain_fsdp2.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import quantshard

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--output", default="outputs/adapter")
options = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
with quantshard.load_shares(mesh):
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, quantization_config=quantization)

torch.manual_seed(0)  # Each rank keeps its part of the adapter that it made itself.
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
for module in (*base.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)

tokens = AutoTokenizer.from_pretrained(options.model)(topics["with"], return_tensors="pt")["input_ids"]
batch = tokens.roll(64 * mesh.get_rank(), 1)[:, :64].to(device)
model.train()
for step in range(options.steps):
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if mesh.get_rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.2f}")

model.save_pretrained(options.output)  # On all ranks: it gathers the adapter, and one of them writes.
torch.distributed.destroy_process_group()
