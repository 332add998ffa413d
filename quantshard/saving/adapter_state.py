"""Finds and gathers the tensors that saving an adapter reads, and leaves the rest of the model sharded."""

import copy
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from quantshard.distributed import barrier, is_shard
from quantshard.engines import access
from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.sharding import load_group_of_model
from quantshard.nn import key_prefix
from quantshard.patching import Proceed
from quantshard.saving import full_state_dict


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside the wrappers of torch.compile and FSDP1."""
    while inner := {"_orig_mod", "_fsdp_wrapped_module"} & model._modules.keys():
        model = model._modules[inner.pop()]
    return model


def is_peft_model(model: torch.nn.Module) -> bool:
    from peft import PeftModel

    return isinstance(model, PeftModel)


def holds_shards(model: torch.nn.Module) -> bool:
    """Whether ZeRO-3 or FSDP has sharded the model. False if transformers did, since it and peft can save that."""
    if getattr(getattr(model, "config", None), "distributed_config", None) or getattr(model, "tp_size", None):
        return False
    has_fsdp = fsdp1.wrapper_of(model) is not None or any(hasattr(each, "_get_fsdp_state") for each in model.modules())
    return has_fsdp or any(map(access.is_sharded, model.parameters()))


@dataclass
class AdapterState:
    """Some adapters of a sharded model, which are to be saved."""

    model: torch.nn.Module
    """A `PeftModel`, or a transformers model that holds adapters itself."""
    adapter_names: Collection[str]
    save_embedding_layers: bool | str = "auto"

    def _needed(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The entries of the state dict `tensors` that peft's save reads.

        That depends on the method and on the vocabulary's size, so peft is asked, with placeholders for the tensors.
        """
        from peft import get_peft_model_state_dict

        placeholders = {key: _placeholder(tensor) for key, tensor in tensors.items()}
        picked: list[torch.Tensor] = []
        with warnings.catch_warnings(), plain_modules(self.model, placeholders):
            warnings.simplefilter("ignore")  # The real save repeats them.
            for name in self.adapter_names:
                picked += get_peft_model_state_dict(
                    self.model, dict(placeholders), name, save_embedding_layers=self.save_embedding_layers
                ).values()
        ids = set(map(id, picked))
        # peft may return something computed from an adapter's tensors, such as a prefix, so those all count as read.
        return {
            key: tensor for key, tensor in tensors.items() if self._is_adapter_key(key) or id(placeholders[key]) in ids
        }

    def _is_adapter_key(self, key: str) -> bool:
        return any(part in self.adapter_names for part in key.split("."))

    def save(self, options: Mapping[str, object], write: Proceed) -> None:
        """This rank's part of `save_pretrained(**options)`. `write(state_dict=...)` is the library's own save."""
        given: Any = options.get("state_dict")

        def write_full(full: Mapping[str, torch.Tensor]) -> None:
            with plain_modules(self.model, full):
                write(state_dict=full)

        if self._needs_all_ranks(given):
            full_state_dict.write_gathered(self.model, options, lambda keep: self.gather(keep, given), write_full)
        elif not given:
            write(state_dict=given)
        elif options.get("is_main_process", True):
            full_state_dict.refuse_empty_tensors(
                {key: given[key] for key in filter(self._is_adapter_key, given)}, self.model
            )
            full_state_dict.refuse_empty_tensors(self._needed(given), self.model)
            write_full(given)

    def _needs_all_ranks(self, given: Mapping[str, torch.Tensor] | None) -> bool:
        """Whether the save must gather tensors. `given` is the caller's state dict, if any."""
        if given is not None:
            read = self._needed(given) if any(map(is_shard, given.values())) else {}
            return any(map(fsdp2.is_dtensor, given.values())) or any(map(is_shard, read.values()))
        if (wrapper := fsdp1.wrapper_of(self.model)) is not None:
            return not fsdp1.is_summoned(wrapper)
        return any(map(access.is_sharded, self._needed(self.model.state_dict(keep_vars=True)).values()))

    def gather(self, keep: bool, given: Mapping[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
        """All-gather the tensors that the save reads, and all trainable ones. Only ranks with `keep` get the values.

        Every rank must call it, inside `together()`.
        """
        if given is None and (wrapper := fsdp1.wrapper_of(self.model)) is not None:
            return self._gather_fsdp1(wrapper, keep)
        tensors = self.model.state_dict(keep_vars=True) if given is None else given
        trained = {key: tensor for key, tensor in tensors.items() if getattr(tensor, "requires_grad", False)}
        is_rank0 = full_state_dict.rank_among_holders(self.model) == 0
        # peft may ask the hub whether the embeddings were resized, and ranks could get different answers.
        keys = barrier(full_state_dict.SAVE, list(self._needed(tensors)) if is_rank0 else None, operator.itemgetter(0))
        return full_state_dict.gather(self.model, {key: tensors[key] for key in keys} | trained, keep)

    def _gather_fsdp1(self, wrapper: torch.nn.Module, keep: bool) -> dict[str, torch.Tensor]:
        """FSDP1 can only gather the entire model. Rank 0 takes that, and broadcasts the adapter if others need it."""
        from torch.distributed.fsdp import FullStateDictConfig, StateDictType

        on_rank0 = FullStateDictConfig(offload_to_cpu=wrapper.compute_device.type != "cpu", rank0_only=True)
        with wrapper.state_dict_type(wrapper, StateDictType.FULL_STATE_DICT, on_rank0):
            state_dict = wrapper.state_dict()
        group, is_rank0 = load_group_of_model(self.model), full_state_dict.rank_among_holders(self.model) == 0
        if not barrier(full_state_dict.SAVE, keep and not is_rank0):
            return state_dict
        message = [self._needed(state_dict) if is_rank0 else None]
        barrier(full_state_dict.SAVE)
        dist.broadcast_object_list(
            message, dist.get_global_rank(group, 0) if group else 0, group, wrapper.compute_device
        )
        return message[0] or {}


def _placeholder(tensor: object) -> object:
    """Zeros of the tensor's unsharded shape, which take no memory."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.zeros((), dtype=dtype).expand(getattr(tensor, "ds_shape", tensor.shape))


@contextmanager
def plain_modules(model: torch.nn.Module, state_dict: Mapping[str, object]) -> Iterator[None]:
    """Temporarily replace the prompt encoder and `modules_to_save` with copies that hold `state_dict`'s tensors.

    peft's save runs the prompt encoder, and asks each of `modules_to_save` for its state dict. Under an engine those
    calls are collectives. With the copies, one rank can save alone.
    """
    with ExitStack() as stack:
        for path, container in list(model.named_modules()):
            kind = path.rpartition(".")[2]
            if kind in ("prompt_encoder", "modules_to_save") and isinstance(container, torch.nn.ModuleDict):
                stack.callback(container._modules.update, dict(container._modules))
                for name, module in list(container.items()):
                    container[name] = _unsharded_copy(module, key_prefix(f"{path}.{name}"), state_dict)
        yield


def _unsharded_copy(module: torch.nn.Module, prefix: str, state_dict: Mapping[str, object]) -> torch.nn.Module:
    """A shallow copy of `module` without an engine's hooks and wrappers. `prefix` starts its keys in `state_dict`."""
    module = module._modules.get("_fsdp_wrapped_module", module)
    is_fsdp2_unit = hasattr(module, "_get_fsdp_state")
    result: torch.nn.Module = object.__new__(type(module).__bases__[-1] if is_fsdp2_unit else type(module))
    for name, value in vars(module).items():
        if name not in ("forward", "_compiled_call_impl") and f"{prefix}{name}" not in state_dict:
            vars(result)[name] = copy.copy(value) if isinstance(value, list) else value  # An LSTM lists its weights.
    torch.nn.Module.__init__(result)  # Drops the engine's hooks.
    result.training = module.training
    result._buffers.update(module._buffers)
    result._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    result._parameters.update({name: value for name, value in module._parameters.items() if name != "_flat_param"})
    for key, value in state_dict.items():
        name = key.removeprefix(prefix)
        if "." not in name and name != key and name not in result._buffers and isinstance(value, torch.Tensor):
            setattr(result, name, torch.nn.Parameter(value, requires_grad=False))
    for name, child in module.named_children():
        result.add_module(name, _unsharded_copy(child, f"{prefix}{name}.", state_dict))
    return result
