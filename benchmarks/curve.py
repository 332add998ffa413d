"""SmolLM2's loss curve with the fused LoRA layer, beside that of the stock libraries: python -m benchmarks.curve"""

import argparse
import json
import statistics
from pydoc_data.topics import topics

import peft
import torch
import transformers as tf

import quantshard
from benchmarks import job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 128
_WINDOW = 50


def losses(steps: int, seed: int = 0) -> list[float]:
    """The losses of a usual QLoRA job on Python's own help texts. Each step takes the next 128 tokens."""
    ids = tf.AutoTokenizer.from_pretrained(MODEL)("".join(topics.values()), return_tensors="pt")["input_ids"][0]
    bits = tf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = tf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, quantization_config=bits)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).train()
    optimizer, found = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4), []
    torch.manual_seed(seed)
    for batch in ids[: steps * _TOKENS].view(steps, 1, _TOKENS).to(job.DEVICE):
        with torch.autocast(job.DEVICE, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    curves = {"stock": losses(steps), "stock, other dropout": losses(steps, seed=1)}
    quantshard.apply_patches()
    curves["fused"] = losses(steps)
    for name, curve in curves.items():
        gaps = [abs(own - stock) for own, stock in zip(curve, curves["stock"], strict=True)]
        means = [statistics.mean(each) for each in (curve[:_WINDOW], curve[-_WINDOW:], gaps)]
        print(
            name, json.dumps(dict(zip(("first", "last", "mean_gap", "largest_gap"), (*means, max(gaps)), strict=True)))
        )


if __name__ == "__main__":
    main()
