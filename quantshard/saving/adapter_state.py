"""Finds and gathers the tensors that saving an adapter reads, and leaves the rest of the model sharded."""

import operator
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from quantshard.distributed import barrier, is_shard
from quantshard.engines import access
from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.sharded_models import load_group_of_model
from quantshard.patching.patch import Proceed
from quantshard.saving import gathering
from quantshard.saving.stand_ins import plain_modules


def unwrapped(model: nn.Module) -> nn.Module:
    while inner := {"_orig_mod", "_fsdp_wrapped_module"} & model._modules.keys():
        model = model._modules[inner.pop()]
    return model


def is_peft_model(model: nn.Module) -> bool:
    from peft import PeftModel

    return isinstance(model, PeftModel)


def holds_shards(model: nn.Module) -> bool:
    """False for a model that transformers has distributed itself, which it and peft know how to save."""
    if getattr(getattr(model, "config", None), "distributed_config", None) or getattr(model, "tp_size", None):
        return False
    return any(map(is_shard, model.parameters())) or any(engine.has_sharded(model) for engine in access.ENGINES)


@dataclass
class AdapterState:
    model: nn.Module
    """A `PeftModel`, or a transformers model that holds adapters itself."""
    names: Collection[str]
    save_embedding_layers: bool | str = "auto"

    def read_from(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The entries that saving reads. peft picks them, since that depends on the method and on the vocabulary."""
        from peft import get_peft_model_state_dict

        stand_ins = {key: _stand_in(tensor) for key, tensor in tensors.items()}
        picked: list[torch.Tensor] = []
        with warnings.catch_warnings(), plain_modules(self.model, stand_ins):
            warnings.simplefilter("ignore")  # The real save repeats them.
            for name in self.names:
                options = {"save_embedding_layers": self.save_embedding_layers}
                picked += get_peft_model_state_dict(self.model, dict(stand_ins), name, **options).values()
        ids = set(map(id, picked))
        # What peft computes from an adapter's own tensors, such as a prefix, no longer shows where it came from.
        return {key: tensor for key, tensor in tensors.items() if self._owns(key) or id(stand_ins[key]) in ids}

    def _owns(self, key: str) -> bool:
        return any(part in self.names for part in key.split("."))

    def save(self, as_called: Mapping[str, object], write: Proceed) -> None:
        """What `save_pretrained` does on one rank. `write(state_dict=...)` is the library's own save."""
        given: Any = as_called.get("state_dict")

        def write_plainly(whole: Mapping[str, torch.Tensor]) -> None:
            with plain_modules(self.model, whole):
                write(state_dict=whole)

        if self._needs_all_ranks(given):
            gathering.write_gathered(self.model, as_called, lambda keep: self.gather(keep, given), write_plainly)
        elif not given:
            write(state_dict=given)
        elif as_called.get("is_main_process", True):
            gathering.refuse_empty_tensors({key: given[key] for key in filter(self._owns, given)}, self.model)
            gathering.refuse_empty_tensors(self.read_from(given), self.model)
            write_plainly(given)

    def _needs_all_ranks(self, given: Mapping[str, torch.Tensor] | None) -> bool:
        if given is not None:
            read = self.read_from(given) if any(map(is_shard, given.values())) else {}
            return any(map(fsdp2.FSDP2.holds, given.values())) or any(map(is_shard, read.values()))
        if (wrapper := fsdp1.wrapper_of(self.model)) is not None:
            return not fsdp1.is_summoned(wrapper)
        return any(map(access.is_sharded, self.read_from(self.model.state_dict(keep_vars=True)).values()))

    def gather(self, keep: bool, given: Mapping[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
        """What saving reads and whatever is trained, whole where `keep` is set. Call it in `together()`."""
        if given is None and (wrapper := fsdp1.wrapper_of(self.model)) is not None:
            return self._gather_fsdp1(wrapper, keep)
        tensors = self.model.state_dict(keep_vars=True) if given is None else given
        trained = {key: tensor for key, tensor in tensors.items() if getattr(tensor, "requires_grad", False)}
        is_rank0 = gathering.rank_among_holders(self.model) == 0
        # peft may ask the hub whether the embeddings were resized, and ranks could get different answers.
        keys = barrier(gathering.SAVE, list(self.read_from(tensors)) if is_rank0 else None, operator.itemgetter(0))
        return gathering.gather(self.model, {key: tensors[key] for key in keys} | trained, keep)

    def _gather_fsdp1(self, wrapper: nn.Module, keep: bool) -> dict[str, torch.Tensor]:
        """FSDP1 gives all or nothing, so only rank 0 takes it all."""
        from torch.distributed.fsdp import FullStateDictConfig, StateDictType

        on_rank0 = FullStateDictConfig(offload_to_cpu=wrapper.compute_device.type != "cpu", rank0_only=True)
        with wrapper.state_dict_type(wrapper, StateDictType.FULL_STATE_DICT, on_rank0):
            state_dict = wrapper.state_dict()
        load_group, is_rank0 = load_group_of_model(self.model), gathering.rank_among_holders(self.model) == 0
        if not barrier(gathering.SAVE, keep and not is_rank0):
            return state_dict
        message = [self.read_from(state_dict) if is_rank0 else None]
        barrier(gathering.SAVE)
        dist.broadcast_object_list(
            message, dist.get_global_rank(load_group, 0) if load_group else 0, load_group, wrapper.compute_device
        )
        return message[0] or {}


def _stand_in(tensor: object) -> object:
    """Zeros of the whole shape, in no memory."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.zeros((), dtype=dtype).expand(getattr(tensor, "ds_shape", tensor.shape))
