"""Chooses, on all ranks alike, what a weight sync sends: the adapter alone, or the tensors that it changes."""

import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import torch

from quantshard import log
from quantshard.cli.merge import device as merge_device
from quantshard.distributed import barrier
from quantshard.errors import UnsupportedSetupError
from quantshard.patching import scope
from quantshard.saving import together
from quantshard.sync import adapter, requantized
from quantshard.sync.dequantized import PURPOSE, DequantizedModel
from quantshard.sync.receivers import Colocated, Server


def is_stored_quantized(model: Any) -> bool:
    """Whether the checkpoint itself is quantized, and not only the model that was loaded from it."""
    return bool(getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False))


class PolicySync:
    """Sends a peft model to vLLM. All ranks make one, and call `send` together.

    Args:
        receiver: None on a rank that does not talk to vLLM.
        folder: Where adapters are saved for vLLM to read.
    """

    def __init__(self, model: Any, receiver: Server | Colocated | None, device: torch.device, folder: str) -> None:
        self._model, self._receiver, self._device, self._folder = model, receiver, device, Path(folder).absolute()
        self._saved: tempfile.TemporaryDirectory[str] | None = None
        with together(purpose=PURPOSE):
            self._is_quantized = self._agree(receiver and receiver.is_quantized and is_stored_quantized(model))
            if self._is_quantized and receiver:
                receiver.start_from_checkpoint(model.name_or_path)
            self._has_base, self._has_said_why = self._is_quantized, False
            self._obstacle = self._agree(
                receiver and (adapter.unsupported_reason(model) or receiver.adapter_obstacle(model))
            )
            if not self._is_quantized:
                DequantizedModel(model, device)  # It refuses what it could not send.

    def _agree(self, answer: Any) -> Any:
        """The first true answer of any rank, or None."""
        return barrier(PURPOSE, answer or None, lambda answers: next(filter(None, answers), None))

    def send(self) -> None:
        with together(purpose=PURPOSE), scope.setting(merge_device.current, self._device):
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
        model = DequantizedModel(self._model, self._device)
        update = model.update(everything=not self._has_base, merged=merged, keep=bool(self._receiver))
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
