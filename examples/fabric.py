"""QLoRA under Lightning Fabric's FSDP2 strategy.

torchrun --nproc-per-node 2 examples/fabric.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import quantshard

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--output", default="outputs/adapter")
options = parser.parse_args()


def shard(model: PeftModel, mesh: DeviceMesh) -> PeftModel:
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


world, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
strategy = ModelParallelStrategy(shard, data_parallel_size=world, tensor_parallel_size=1)
fabric = Fabric(strategy=strategy, devices=per_node, num_nodes=world // per_node)
fabric.launch()
fabric.seed_everything(0)

dtype = torch.bfloat16 if fabric.device.type == "cuda" else torch.float32
quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
with quantshard.load_shares(strategy.device_mesh["data_parallel"]):
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, quantization_config=quantization)

model = fabric.setup_module(get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])))
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = fabric.setup_optimizers(torch.optim.AdamW(trained, lr=1e-3))

tokens = AutoTokenizer.from_pretrained(options.model)(topics["with"], return_tensors="pt")["input_ids"]
batch = fabric.to_device(tokens.roll(64 * fabric.global_rank, 1)[:, :64])
model.train()
for step in range(options.steps):
    loss = model(input_ids=batch, labels=batch).loss
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    fabric.print(f"step {step + 1}: loss {loss.item():.2f}")

model.module.save_pretrained(options.output)  # On all ranks: it gathers the adapter, and one of them writes.
