"""Trainer reads a checkpoint's adapter file in two cases in which it would ignore it.

DeepSpeed's checkpoint and FSDP2's full state dict leave out frozen parameters, so resized embeddings and frozen
adapter weights would silently keep their initial values. And without an engine, Trainer looks for a full model's
weights if the adapter came from transformers' own `load_adapter` or `add_adapter`.
"""

import operator
from pathlib import Path
from typing import Any

import torch

from quantshard import saving
from quantshard.distributed import barrier
from quantshard.nn import key_prefix
from quantshard.patching import Hook, Patch, Proceed, before
from quantshard.saving import adapter_keys


def _read_adapter(folder: Path) -> dict[str, torch.Tensor]:
    """The tensors of the adapter file in `folder`, or none if there is no such file."""
    from peft import load_peft_weights

    return load_peft_weights(str(folder), device="cpu") if any(folder.glob("adapter_model.*")) else {}


def _load_built_in_adapter(trainer: Any, checkpoint: str) -> bool:
    """Without an engine, loads an adapter that transformers itself manages. Returns whether it did."""
    from peft import set_peft_model_state_dict

    model = saving.unwrapped(trainer.model)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or not vars(model).get("_hf_peft_config_loaded"):
        return False
    saved = {key.removeprefix("base_model.model."): value for key, value in _read_adapter(Path(checkpoint)).items()}
    if saved:
        set_peft_model_state_dict(model, saved, model.active_adapters()[0])
    return bool(saved)


def _load_checkpoint(proceed: Proceed, self: Any, resume_from_checkpoint: str | None = None) -> None:
    """Wraps both resuming and the loading of the best model, which has no such argument."""
    if not _load_built_in_adapter(self, resume_from_checkpoint or self.state.best_model_checkpoint):
        proceed()


def _load_frozen_weights(self: Any, checkpoint: str | None) -> None:
    """Restores frozen parameters from the adapter file, after the engine has loaded its own checkpoint.

    Only rank 0 reads the file, since it may not exist on the other hosts.
    """
    model = saving.unwrapped(self.model)
    is_fsdp2 = self.is_fsdp_enabled and getattr(self.accelerator, "is_fsdp2", False)
    if checkpoint and (self.is_deepspeed_enabled or is_fsdp2) and saving.is_peft_model(model):
        frozen = {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
        saved = _saved_values(frozen, model.peft_config, checkpoint) if torch.distributed.get_rank() == 0 else {}
        for name in barrier("resume from a checkpoint", list(saved), operator.itemgetter(0)):
            _broadcast_into(frozen[name], saved.get(name), self.args.device)


def _saved_values(parameters: dict[str, Any], adapters: list[str], checkpoint: str) -> dict[str, torch.Tensor]:
    """The saved values of those `parameters` that the checkpoint's adapter files have, by parameter name."""
    values = {}
    for adapter in adapters:
        saved = _read_adapter(Path(checkpoint, "" if adapter == "default" else adapter))
        if (name := f"prompt_encoder.{adapter}.frozen_embedding") in parameters and "prompt_embeddings" in saved:
            values[name] = saved["prompt_embeddings"][: _full_shape(parameters[name])[0]]  # A cartridge's first rows.
        for name, parameter in parameters.items():
            value = saved.get(adapter_keys.saved_key(key_prefix(name).removesuffix("."), adapter))
            if value is not None and value.shape == _full_shape(parameter):
                values[name] = value
    return values


def _full_shape(parameter: torch.Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


@torch.no_grad()
def _broadcast_into(parameter: Any, value: torch.Tensor | None, device: torch.device) -> None:
    """Sets a parameter, sharded or not, to rank 0's full `value`. The other ranks pass None."""
    full = torch.empty(_full_shape(parameter), dtype=parameter.dtype, device=device)
    torch.distributed.broadcast(full if value is None else full.copy_(value), src=0)
    if hasattr(parameter, "placements"):
        from torch.distributed.tensor import distribute_tensor

        parameter.to_local().copy_(distribute_tensor(full, parameter.device_mesh, parameter.placements).to_local())
    elif hasattr(parameter, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            parameter.copy_(full)
    else:
        parameter.copy_(full)


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3 and FSDP2, resuming silently loses resized embeddings; `load_adapter` models cannot resume",
    needs=("peft", "accelerate"),
    landed=("transformers.trainer:Trainer._load_frozen_adapter_weights",),
    hooks=(
        Hook("transformers.trainer:Trainer._load_from_checkpoint", _load_checkpoint),
        Hook("transformers.trainer:Trainer._load_best_model", _load_checkpoint),
        before("transformers.trainer:Trainer._load_optimizer_and_scheduler", _load_frozen_weights),
    ),
)
