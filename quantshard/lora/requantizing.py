"""Refuses a merge into quantized weights that would lose the adapter.

peft adds the update to the decoded weight, and rounds to the nearest code. A trained update is mostly far smaller
than the step between two codes, so most weights come back unchanged.
"""

from contextlib import nullcontext
from typing import Any

import torch

from quantshard.engines import access
from quantshard.errors import UnsupportedSetupError
from quantshard.formats import Site, is_packed
from quantshard.nn import quantized_weights

WAY_OUT = "save the adapter, and merge it into the 16-bit base with `quantshard merge BASE ADAPTER OUT`."
_LEAST_KEPT = 0.9
_SAMPLED_LAYERS = 8


def _change_kept(layer: torch.nn.Module, update: torch.Tensor) -> torch.Tensor:
    """How the layer's (out, in) matrix would change if peft added `update` to it, and quantized it again."""
    (weight,) = quantized_weights(layer, recurse=False)
    before = weight.dequantize(weight.decoder.dtype or torch.float32)
    settings = {"bnb_4bit_quant_type": getattr(weight.tensor, "quant_type", None)}
    stored = weight.format.encode(before + update, settings)
    packing = weight.format.layout(Site([weight.key], len(update), update.shape[1], settings), stored)
    return weight.format.decode(packing, stored, *map(range, update.shape)) - before


@torch.no_grad()
def refuse_lossy_merge(layers: list[Any], adapter_names: list[str] | None) -> None:
    """Tries the merge on a few LoRA layers, and changes none. If they are sharded, it takes all ranks."""
    from peft.tuners.lora import LoraLayer

    layers = [each for each in layers if is_packed(each.get_base_layer())]
    if not all(isinstance(each, LoraLayer) for each in layers):
        raise UnsupportedSetupError(
            "Quantizing the merged weights again may round this adapter away, and only a LoRA can be checked. "
            "Nothing has been merged: save the adapter, load it onto the 16-bit base, and merge it there."
        )
    kept = wanted = 0.0
    for layer in layers[:: len(layers) // _SAMPLED_LAYERS | 1]:
        names = (set(adapter_names or layer.active_adapters) & set(layer.lora_A)) - set(layer.merged_adapters)
        with access.editable(layer) if any(map(access.is_released, layer.parameters())) else nullcontext():
            for update in map(layer.get_delta_weight, sorted(names)):
                kept += (_change_kept(layer.get_base_layer(), update).float() * update).sum().item()
                wanted += update.float().square().sum().item()
    if kept < _LEAST_KEPT * wanted:
        raise UnsupportedSetupError(
            f"Quantizing the merged weights again would keep only {kept / wanted:.0%} of this adapter's update. "
            f"Nothing has been merged: {WAY_OUT}"
        )
