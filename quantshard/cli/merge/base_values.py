"""The values that the adapter is merged onto: by default, those that the base had in training."""

import torch

from quantshard.checkpoint import Stored
from quantshard.cli.merge import base_tensors, dequantize
from quantshard.cli.merge.base_checks import Record
from quantshard.cli.merge.quantize_on_load import OnLoad, Quantization
from quantshard.errors import CommandError
from quantshard.formats import Settings
from quantshard.mapping.key_map import KeyMap
from quantshard.saving.base_record import format_name


class BaseValues:
    """The base's `tensors` in `dtype`, decoded by its `settings`, or else quantized as `onto` or the `record` says.

    Attributes:
        decoded: The tensors that the checkpoint has quantized.
        on_load: Those that the load quantized, if any.
    """

    def __init__(
        self,
        key_map: KeyMap,
        tensors: Stored,
        settings: Settings,
        dtype: torch.dtype,
        onto: str | None,
        record: Record | None,
    ) -> None:
        self._key_map, self._onto, self._record = key_map, onto, record
        self.settings, self.decoded = settings, dequantize.Decoded(key_map, tensors, settings, dtype)
        self.stored_format = format_name(settings) if self.decoded.matrices else None
        how = self._quantization(dtype)
        self.on_load = how and OnLoad(how, key_map, dtype, only_stacks=bool(self.stored_format))

    def _quantization(self, dtype: torch.dtype) -> Quantization | None:
        if self._onto == "original":
            return None
        if self._onto and self.stored_format:
            raise CommandError(f"--onto {self._onto} needs a 16-bit base, but this one is in {self.stored_format}")
        if self._onto:
            return Quantization.named(self._onto, self._key_map, dtype)
        # Among stored formats, only bitsandbytes leaves experts for the load to quantize.
        may_quantize = self.stored_format is None or self.settings.get("quant_method") == "bitsandbytes"
        return Quantization.recorded(self._record) if self._record and may_quantize else None

    def groups(self, stacks_experts: bool) -> list[base_tensors.TensorGroup]:
        """See `base_tensors.groups`. Call it once."""
        if not self.on_load:
            return list(base_tensors.groups(self._key_map, self.decoded.tensors, stacks_experts))
        tensors = self.on_load.tensors(self.decoded.tensors)
        return list(self.on_load.groups(base_tensors.groups(self._key_map, tensors, stacks_experts)))

    def __str__(self) -> str:
        """Tells the user which values these are, and why."""
        is_quantized = self.on_load and self.on_load.count
        if self.stored_format:
            experts = ", with its experts quantized as in training" if is_quantized else ""
            return f"Merging onto the base's {self.stored_format} values{experts}."
        values = "the base's original values"
        if self.on_load and is_quantized:
            experts = ", experts included" if self.on_load.has_experts else ""
            values = f"the base quantized to {self.on_load.how} ({self.on_load.count} weights{experts})"
        if self._onto or (self._record and not self._record.is_outdated):
            return f"Merging onto {values}, as {'--onto asks' if self._onto else 'in training'}."
        why = "has changed since its base was recorded" if self._record else "has no record of its base"
        return (
            f"Merging onto {values}, since the adapter {why}. If it was trained on a base that was quantized while "
            "loading, say so with --onto, as in --onto nf4+double."
        )
