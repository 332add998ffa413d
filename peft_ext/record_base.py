"""A saved adapter says what it was trained on: which checkpoint, how that was quantized, and the names of its labels.

peft keeps only the base's name, so a merge cannot know that the adapter belongs to NF4 values, or to another model.
"""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.checkpoint import StoredTensor
from quantshard.engines import edits
from quantshard.loading.headers import checkpoint_tensors
from quantshard.patching import Hook, Patch, Proceed, after, before
from quantshard.saving import base_record
from quantshard.saving.staging import Folder


def _note_checkpoint(model: nn.Module, state_dict: Any, **options: Any) -> None:
    if getattr(model, "_hf_peft_config_loaded", False):  # These are an adapter's tensors.
        return
    tensors = checkpoint_tensors(state_dict, options)
    base_record.note_load(model, {key: each for key, each in tensors.items() if _is_readable(each)})


def _is_readable(tensor: Any) -> bool:
    """False for the empty tensors that some ranks get, and for the tensor classes of other quantization libraries."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return isinstance(tensor, StoredTensor)
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _note_quantization(self: Any, model: nn.Module) -> None:
    base_record.note_quantization(model, self)


def _take_checksums(proceed: Proceed) -> object:
    result = proceed()
    if isinstance(model := result[0] if isinstance(result, tuple) else result, nn.Module):
        edits.remember(model)
    return result


def _note_edits(model: nn.Module) -> None:
    edits.mark(model, set(edits.find(model)))


def _note_merge(self: nn.Module) -> None:
    base_record.forget_fingerprint(self)


def _write(model: nn.Module, folder: Path, is_safetensors: bool, is_for_loaded_base: bool = True) -> None:
    if (weights := folder / base_record.ADAPTER_FILES[not is_safetensors]).exists():
        base_record.write(model, weights, is_for_loaded_base)


def _save_adapters(
    proceed: Proceed,
    self: Any,
    save_directory: Folder,
    safe_serialization: bool,
    selected_adapters: Collection[str] | None,
    is_main_process: bool,
    path_initial_model_for_weight_conversion: str | None = None,
) -> None:
    proceed()
    for name in (self.peft_config if selected_adapters is None else selected_adapters) if is_main_process else ():
        # PiSSA's recipe trains on a saved residual model, and converts the adapter to one for the original.
        is_plain = getattr(self.peft_config[name], "init_lora_weights", None) is True
        is_for_original = bool(path_initial_model_for_weight_conversion) and is_plain
        _write(self, Path(save_directory, "" if name == "default" else name), safe_serialization, not is_for_original)


def _save_model(self: Any, save_directory: Folder, is_main_process: bool, safe_serialization: bool = True) -> None:
    """transformers saves an adapter itself, if the model got it through `add_adapter`."""
    writes = getattr(self, "should_save_on_this_rank", bool)(is_main_process)
    if writes and getattr(self, "_hf_peft_config_loaded", False):
        _write(self, Path(save_directory), safe_serialization)


def _copy_for_upload(self: Any, checkpoint_folder: str) -> None:
    """To upload a checkpoint's adapter, Trainer copies its files by name. It skips that while an upload is running."""
    is_free = self.args.hub_always_push or self.push_in_progress is None or self.push_in_progress.is_done()
    record = Path(checkpoint_folder, base_record.FILE)
    if is_free and self.is_world_process_zero() and self.args.hub_strategy != "end" and record.exists():
        shutil.copy(record, self.args.output_dir)


PATCH = Patch(
    module=__name__,
    symptom="An adapter does not say how its base was quantized, so it is merged into other values",
    links=("huggingface/peft#2105",),
    proposed_to="peft",
    hooks=(
        before("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _note_checkpoint),
        Hook("transformers.modeling_utils:PreTrainedModel.from_pretrained", _take_checksums),
        before("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _note_edits),
        before("accelerate.accelerator:Accelerator.prepare_model", _note_edits, "accelerate"),
        after("transformers.quantizers.base:HfQuantizer.postprocess_model", _note_quantization),
        after("peft.tuners.tuners_utils:BaseTuner.merge_and_unload", _note_merge, "peft>=0.18"),
        after("peft.tuners.lora.model:LoraModel.merge_and_unload", _note_merge, "peft<0.18"),
        Hook("peft.peft_model:PeftModel.save_pretrained", _save_adapters, innermost=True, saves=True),
        after("transformers.modeling_utils:PreTrainedModel.save_pretrained", _save_model, innermost=True, saves=True),
        before("transformers.trainer:Trainer._push_from_checkpoint", _copy_for_upload, "accelerate", required=False),
    ),
)
