"""Chooses, on all ranks alike, what a weight sync sends: the adapter alone, or the tensors that it changes."""

import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import torch

from quantshard import log
from quantshard.cli.merge import device as merge_device
from quantshard.distributed import barrier
from quantshard.engines import edits
from quantshard.errors import UnsupportedSetupError
from quantshard.patching import scope
from quantshard.saving import together
from quantshard.sync import adapter, requantized
from quantshard.sync.dequantized import PURPOSE, DequantizedModel
from quantshard.sync.receivers import Colocated, Server


def is_stored_quantized(model: Any) -> bool:
    """Whether the checkpoint itself is quantized, and not only the model that was loaded from it."""
    return bool(getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False))


def _refuse_untying(model: Any) -> None:
    """vLLM has one tensor for tied embeddings, so it would apply the embeddings' LoRA to the head too."""
    base = model.get_base_model()
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    is_adapted = [each in adapter.lora_layers(model).values() for each in (embeddings, head)]
    if any(is_adapted) and embeddings.weight is head.weight and not all(is_adapted):
        raise UnsupportedSetupError(
            "vLLM cannot hold a LoRA on embeddings that are tied to the head. Leave them out of target_modules."
        )


def _refuse_changed_base(model: Any) -> None:
    """A quantized vLLM gets only what a saved adapter holds."""
    base = model.get_base_model()
    edited = (f"{path}.{name}" for path, name in edits.marked(base) if "original_module" not in path)
    if key := next((key for key in (*edited, *adapter.trained_besides(model)) if "modules_to_save" not in key), None):
        raise UnsupportedSetupError(
            f"The script changes {key}, which is no part of the adapter, so vLLM would not get it. Name its module in "
            "modules_to_save."
        )


class PolicySync:
    """Sends a peft model to vLLM. All ranks make one, and call `send` together.

    Args:
        receiver: None on a rank that does not talk to vLLM.
        folder: Where adapters are saved for vLLM to read.
    """

    def __init__(self, model: Any, receiver: Server | Colocated | None, device: torch.device, folder: str) -> None:
        self._model, self._receiver, self._folder = model, receiver, Path(folder).absolute()
        self._device = merge_device.CPU if device.type == "cpu" else device  # accelerate may give the CPU an index.
        self._saved: tempfile.TemporaryDirectory[str] | None = None
        with together(purpose=PURPOSE):
            self._is_quantized = self._agree(receiver and receiver.is_quantized and is_stored_quantized(model))
            if self._is_quantized and receiver:
                receiver.start_from_checkpoint(model.name_or_path)
            self._has_base, self._has_said_why = self._is_quantized, False
            self._obstacle = self._agree(
                receiver and (adapter.unsupported_reason(model) or receiver.adapter_obstacle(model))
            )
            _refuse_untying(model)
            if not self._is_quantized:
                self._dequantized()  # It refuses what it could not send.

    def _dequantized(self) -> DequantizedModel:
        return DequantizedModel(self._model, self._device, self._receiver.dtype if self._receiver else torch.bfloat16)

    def _agree(self, answer: Any) -> Any:
        """The first true answer of any rank, or None."""
        return barrier(PURPOSE, answer or None, lambda answers: next(filter(None, answers), None))

    def send(self) -> None:
        with together(purpose=PURPOSE), scope.setting(merge_device.current, self._device):
            if self._is_quantized:
                _refuse_changed_base(self._model)
            if not self._obstacle:
                if not self._has_base:
                    self._send_dequantized(merged=False)
                self._obstacle = self._agree(self._send_adapter())
            if self._obstacle:
                if not self._has_said_why:
                    log.note(f"vLLM gets the changed tensors and not the adapter alone, as {self._obstacle}.")
                self._has_said_why = True
                self._send_requantized() if self._is_quantized else self._send_dequantized(merged=True)

    def _send_adapter(self) -> str | None:
        """Returns vLLM's reason if it does not take the adapter."""
        folder = self._save_adapter()
        try:
            if self._receiver:
                self._receiver.load_adapter(folder)
        except (RuntimeError, ValueError) as error:
            return f"it refused that ({error})"
        return None

    def _send_requantized(self) -> None:
        folder = self._save_adapter()
        if self._receiver:
            self._receiver.load_tensors(requantized.update(self._model, folder, self._device))

    def _send_dequantized(self, merged: bool) -> None:
        """The first time, this sends all tensors: the server's own are not the quantized values of training."""
        update = self._dequantized().update(everything=not self._has_base, merged=merged, keep=bool(self._receiver))
        if self._receiver:
            self._receiver.load_tensors(update)
        deque(update.tensors, maxlen=0)
        self._has_base = True

    def _save_adapter(self) -> Path:
        """Save the adapter in a new folder, which stays until the next one is made, since vLLM may read it again."""
        name, *others = self._model.active_adapters
        if others:
            raise UnsupportedSetupError("A vLLM with a quantized checkpoint can be sent only one active adapter.")
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._saved:
            self._saved.cleanup()
        self._saved = tempfile.TemporaryDirectory(prefix=".vllm-policy-", dir=self._folder)
        options = {"selected_adapters": [name], "save_embedding_layers": False}
        self._model.save_pretrained(self._saved.name, is_main_process=bool(self._receiver), **options)
        return Path(self._saved.name, "" if name == "default" else name)
