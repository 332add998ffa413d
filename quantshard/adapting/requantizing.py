"""Refuses a merge into quantized weights that would lose the adapter.

peft adds the update to the decoded weight, and rounds to the nearest code. A trained update is mostly far smaller
than the step between two codes, so most weights come back unchanged.
"""

from contextlib import nullcontext
from typing import Any

import torch

from quantshard import core
from quantshard.engines import access
from quantshard.errors import UnsupportedSetupError

WAY_OUT = "save the adapter, and merge it into the 16-bit base with `quantshard merge BASE ADAPTER OUT`."
_LEAST_KEPT = 0.9
_SAMPLED_LAYERS = 8


@torch.no_grad()
def refuse_lossy_merge(layers: list[Any], adapter_names: list[str] | None) -> None:
    """Tries the merge on a few LoRA layers, and changes none. If they are sharded, it takes all ranks."""
    from peft.tuners.lora import LoraLayer

    layers = [each for each in layers if core.is_packed(each.get_base_layer())]
    if not all(isinstance(each, LoraLayer) for each in layers):
        raise UnsupportedSetupError(
            "Quantizing the merged weights again may round this adapter away, and only a LoRA can be checked. "
            "Nothing has been merged: save the adapter, load it onto the 16-bit base, and merge it there."
        )
    kept = wanted = 0.0
    for layer in layers[:: len(layers) // _SAMPLED_LAYERS | 1]:
        names = (set(adapter_names or layer.active_adapters) & set(layer.lora_A)) - set(layer.merged_adapters)
        quant_format: Any = core.format_of(base := layer.get_base_layer())
        with access.editable(layer) if any(map(access.is_released, layer.parameters())) else nullcontext():
            for update in map(layer.get_delta_weight, sorted(names)):
                kept += (quant_format.change_kept(base, update).float() * update).sum().item()
                wanted += update.float().square().sum().item()
    if kept < _LEAST_KEPT * wanted:
        raise UnsupportedSetupError(
            f"Quantizing the merged weights again would keep only {kept / wanted:.0%} of this adapter's update. "
            f"Nothing has been merged: {WAY_OUT}"
        )
