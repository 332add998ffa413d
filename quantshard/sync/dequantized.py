"""For a server with 16-bit weights: the model's tensors, each gathered, dequantized and merged in its turn."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.cli.merge import lazy
from quantshard.cli.merge.outputs import Entry
from quantshard.cli.merge.rounding import Block, Cost
from quantshard.engines import access
from quantshard.errors import UnsupportedSetupError
from quantshard.lora.experts import term_of
from quantshard.nn import QuantizedWeight, key_prefix, quantized_weights
from quantshard.patching import patcher
from quantshard.sync import adapter, groups
from quantshard.sync.update import Update

PURPOSE = "send the policy to vLLM"


class DequantizedModel:
    """The tensors of a peft model under transformers' names, as TRL sends those of a 16-bit model.

    Quantized and adapted ones are rounded to `dtype`, which is vLLM's.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._quantized = {(each.module, each.name): each for each in quantized_weights(model)}
        self._slots = _slots(model)
        self._adapters = defaultdict[tuple[nn.Module, str], list[Any]](list)
        for path, layer in adapter.lora_layers(model).items():
            self._adapters[slot := (layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))].append(layer)
            if slot not in self._slots.values():
                raise UnsupportedSetupError(
                    f"vLLM has no tensor of its own for {path[:-1]}. Leave it out of the LoRA."
                )

    def update(self, *, everything: bool, merged: bool, keep: bool) -> Update:
        """All tensors or only the changed ones, with the adapter `merged` in or left out.

        Every rank must run through `tensors`. One that does not `keep` them only takes part in the gathering.
        """
        changed = (
            key
            for key, (module, name) in self._slots.items()
            if everything or (module, name) in self._adapters or module._parameters[name].requires_grad
        )
        entries = {key: self._entry(*self._slots[key]) for key in groups.with_groups(changed, self._slots)}
        return Update(entries, self._tensors(entries, merged, keep))

    def _entry(self, module: nn.Module, name: str) -> Entry:
        parameter = module._parameters[name]
        if weight := self._quantized.get((module, name)):
            return Entry(self._dtype, tuple(weight.decoder.shape[:: -1 if _is_conv1d(module) else 1]))
        dtype = self._dtype if (module, name) in self._adapters else parameter.dtype
        return Entry(dtype, tuple(getattr(parameter, "ds_shape", parameter.shape)))

    def _tensors(self, entries: dict[str, Entry], merged: bool, keep: bool) -> Iterator[tuple[str, Tensor]]:
        for key, entry in entries.items():
            module, name = slot = self._slots[key]
            layers = self._adapters.get(slot, []) if merged else []
            with torch.no_grad(), ExitStack() as stack:
                values = self._read(module, name, entry.dtype, keep)
                for layer in layers:
                    _gather_adapter(layer, self._device, stack)
                if values is not None and layers:
                    values = _merged(key, values, layers)
            if values is not None:
                yield key, values.T.contiguous() if _is_conv1d(module) and name == "weight" else values

    def _read(self, module: nn.Module, name: str, dtype: torch.dtype, keep: bool) -> Tensor | None:
        weight: QuantizedWeight | None = self._quantized.get((module, name))
        if weight is None:
            (values,) = access.read_all({name: module._parameters[name]}, PURPOSE)
            return values.to(self._device, dtype) if keep else None
        dequantize = access.read_quantized(weight, self._device, PURPOSE)
        return dequantize(dtype) if keep else None


def _is_conv1d(layer: nn.Module) -> bool:
    """Whether a quantized linear layer has replaced GPT-2's `Conv1D`, whose weight is (in, out)."""
    return getattr(getattr(layer, "source_cls", None), "__name__", None) == "Conv1D"


def _slots(model: Any) -> dict[str, tuple[nn.Module, str]]:
    """The module and the name of each parameter that vLLM has, by its key. A tied one is listed once."""
    if any(getattr(model.peft_config[each], "trainable_token_indices", None) for each in model.active_adapters):
        raise UnsupportedSetupError("vLLM cannot be sent trainable tokens. Name the embeddings in modules_to_save.")
    saved = "|".join(rf"modules_to_save\.{re.escape(each)}" for each in model.active_adapters)
    slots, seen = {}, set()
    for path, module in model.get_base_model().named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            key = re.sub(rf"\.(base_layer|{saved})(?=\.)", "", key_prefix(path) + name)
            if id(parameter) not in seen and not re.search(r"\.(lora_|original_module\.|modules_to_save\.)", key):
                seen.add(id(parameter))
                slots[key] = module, name
    return slots


def _gather_adapter(layer: Any, device: torch.device, stack: ExitStack) -> None:
    """Until `stack` closes, the layer's adapters have their full values, in float32."""
    owners = [each for name, part in layer.named_children() if name != "base_layer" for each in part.modules()]
    slots = [(owner, name) for owner in owners for name, _ in owner.named_parameters(recurse=False)]
    tensors = {f"{index}.{name}": owner._parameters[name] for index, (owner, name) in enumerate(slots)}
    for (owner, name), values in zip(slots, list(access.read_all(tensors, PURPOSE)), strict=True):
        stack.enter_context(patcher.overriding(owner, **{name: values.to(device, torch.float32)}))


def _merged(key: str, values: Tensor, layers: list[Any]) -> Tensor:
    """`values` plus the layers' adapters. It is rounded stochastically, or small updates would not arrive."""
    from trl.generation.vllm_generation import _merge_lora

    if values.ndim == 3 and hasattr(layers[0], "num_experts"):  # In float32, a whole stack would take too much room.
        terms = [
            term_of(layer, name).by_expert for layer in layers for name in layer.active_adapters if name in layer.r
        ]
        result = torch.empty_like(values)
        for expert, matrix in enumerate(values):
            after = sum((each[expert].scaling * each[expert].left @ each[expert].right for each in terms), matrix)
            result[expert] = _rounded(f"{key} {expert}", after, values.dtype)
        return result
    after = values.float()
    for layer in layers:
        # DoRA reads the layer's own weight, which is sharded.
        with patcher.overriding(layer.get_base_layer(), weight=nn.Parameter(after, requires_grad=False)):
            after = _merge_lora(layer, after)
    return _rounded(key, after.flatten(1), values.dtype).view(values.shape)


def _rounded(seed: str, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    result, columns = torch.empty(matrix.shape, dtype=dtype, device=matrix.device), range(matrix.shape[1])
    for rows in lazy.row_blocks(*matrix.shape):
        block = matrix[rows.start : rows.stop].float().contiguous()
        result[rows.start : rows.stop] = Block(None, block, rows, columns, seed, Cost()).to_dtype(dtype)
    return result
