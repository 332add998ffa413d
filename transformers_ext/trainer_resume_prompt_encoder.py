"""Without DeepSpeed or FSDP, Trainer's checkpoints hold the weights of a prompt encoder, and resuming loads them.

peft's file has only the encoder's output. Trainer loads that as the encoder's input, so p-tuning silently resumes from
other values, and a projected prefix fails. The weights go into a separate file, which nothing else reads.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from quantshard import saving
from quantshard.patching import Hook, Patch, Proceed, after, patcher
from quantshard.saving import adapter_keys

_FILE = "prompt_encoder.safetensors"


def _unsaved_encoder_keys(model: nn.Module, adapter: str) -> list[str]:
    """The names of the prompt encoder's parameters that peft's own file leaves out."""
    if adapter not in model.peft_config or model.peft_config[adapter].peft_type == "CARTRIDGE":  # peft restores that.
        return []
    return adapter_keys.unsaved_encoder(dict(model.named_parameters()), adapter)


def _save_encoders(self: Any, output_dir: str | None, _internal_call: bool) -> None:
    from safetensors.torch import save_file

    is_checkpoint = _internal_call and output_dir and not (self.is_deepspeed_enabled or self.is_fsdp_enabled)
    if is_checkpoint and self.args.should_save and saving.is_peft_model(model := self.model):
        names = [name for adapter in model.peft_config for name in _unsaved_encoder_keys(model, adapter)]
        if tensors := {name: model.get_parameter(name).detach().to("cpu", copy=True) for name in names}:
            save_file(tensors, Path(str(output_dir), _FILE), metadata={"format": "pt"})


def _load_checkpoint(proceed: Proceed, self: Any, resume_from_checkpoint: str | None = None) -> None:
    """Resumes, or loads the best model, with a `load_adapter` that also restores the prompt encoder, or raises."""
    from peft import load_peft_weights
    from safetensors.torch import load_file

    model, checkpoint = self.model, resume_from_checkpoint or self.state.best_model_checkpoint

    def load_adapter(load: Proceed, folder: str, adapter: str, **options: object) -> object:
        if not _unsaved_encoder_keys(model, adapter):
            return load(folder, adapter, **options)
        saved = load_peft_weights(folder, device="cpu")
        if (path := Path(checkpoint, _FILE)).exists():
            saved |= load_file(path)
        state = adapter_keys.prompt_adapter_state(dict(model.named_parameters()), adapter, saved)
        return model.load_state_dict(state, strict=False)

    with patcher.wrapping(model, "load_adapter", load_adapter) if saving.is_peft_model(model) else nullcontext():
        proceed()


PATCH = Patch(
    module=__name__,
    symptom="Resuming p-tuning, or loading its best model, silently gives other values",
    links=("huggingface/peft#1247", "huggingface/peft#2256"),
    needs=("peft", "accelerate"),
    landed=("transformers.trainer:Trainer._load_adapter_checkpoint",),
    hooks=(
        after("transformers.trainer:Trainer.save_model", _save_encoders),
        Hook("transformers.trainer:Trainer._load_from_checkpoint", _load_checkpoint),
        Hook("transformers.trainer:Trainer._load_best_model", _load_checkpoint),
    ),
)
