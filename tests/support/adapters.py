"""Each kind of adapter that people train on a quantized model. All is float32, so that engines agree closely."""

import unittest

import peft
import torch

from tests.support import jobs, trainers
from tests.support.checkpoints import VOCABULARY

CAUSAL = {"task_type": "CAUSAL_LM"}
PROMPT = {"num_virtual_tokens": 4}


def _lora(**options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **{**CAUSAL, **options})


CONFIGS = {
    "lora": _lora,
    "added_tokens": _lora,
    "modules_to_save": lambda: _lora(modules_to_save=["lm_head"]),
    "trainable_tokens": lambda: _lora(trainable_token_indices=jobs.batch()["input_ids"][0, :3].tolist()),
    "new_head": lambda: _lora(task_type="SEQ_CLS"),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT, **CAUSAL),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT, **CAUSAL, prefix_projection=True, encoder_hidden_size=16),
    "prefix_and_head": lambda: peft.PrefixTuningConfig(**PROMPT, task_type="SEQ_CLS"),
    "cartridge": lambda: peft.CartridgeConfig(**PROMPT, **CAUSAL, num_frozen_tokens=1),
    "p_tuning": lambda: peft.PromptEncoderConfig(**PROMPT, **CAUSAL, encoder_reparameterization_type="LSTM"),
    "p_tuning_mlp": lambda: peft.PromptEncoderConfig(**PROMPT, **CAUSAL, encoder_hidden_size=16),
}
# These start from a folder that holds an adapter of another kind.
LOADED = {"loaded_by_peft": "added_tokens", "loaded_by_transformers": "lora"}
CLASSIFIERS = ("new_head", "prefix_and_head")
NEED_ORIGINAL_PARAMETERS = ("trainable_tokens", "cartridge", "loaded_by_transformers")  # Else FSDP1 refuses.


def base(path, kind, seed=0):
    torch.manual_seed(seed)
    auto = "AutoModelForSequenceClassification" if kind in CLASSIFIERS else "AutoModelForCausalLM"
    model = jobs.load(path, dtype="float32", storage="uint8", auto=auto)
    if kind in ("added_tokens", "loaded_by_peft"):
        model.resize_token_embeddings(VOCABULARY + 4)
    return model


def build(path, kind, start=None, seed=0):
    """`seed` decides every value that is not in the base's checkpoint, or in the adapter at `start`."""
    if kind == "cartridge" and not hasattr(peft, "CartridgeConfig"):
        raise unittest.SkipTest("this peft has no cartridges")
    model = base(path, kind, seed)
    if kind == "loaded_by_peft":
        return peft.PeftModel.from_pretrained(model, start, is_trainable=True)
    if kind == "loaded_by_transformers":
        model.load_adapter(start, is_trainable=True)
        return model
    if kind == "added_tokens":
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[-4:] = 0.5 + seed  # A reload cannot guess these.
    torch.manual_seed(seed)
    return peft.get_peft_model(model, CONFIGS[kind]())


def trainer(path, folder, engine, kind, start=None, seed=0, **options):
    """A Trainer for an adapter of this kind. `options` are its arguments."""
    if engine == "fsdp1" and kind in NEED_ORIGINAL_PARAMETERS:
        options["fsdp_config"] = {"use_orig_params": True, **options.get("fsdp_config", {})}
    # Once ZeRO-3 is configured, peft sets trainable tokens up on CUDA only.
    early = (engine, kind, jobs.DEVICE) == ("zero3", "trainable_tokens", "cpu") and build(path, kind, seed=seed)
    args = trainers.arguments(engine, folder, **{"bf16": False, **options})
    return trainers.trainer(early or build(path, kind, start, seed), args, rows(kind))


def rows(kind):
    return (
        [{"input_ids": row["input_ids"], "labels": 1} for row in trainers.ROWS]
        if kind in CLASSIFIERS
        else trainers.ROWS
    )


@torch.no_grad()
def loss(model, kind):
    model.eval()
    return model(**{key: torch.tensor([value], device=jobs.DEVICE) for key, value in rows(kind)[0].items()}).loss


def reloaded_loss(path, kind, folder):
    return loss(peft.PeftModel.from_pretrained(base(path, kind), folder), kind).item()
