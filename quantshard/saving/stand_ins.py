"""Lets one rank save an adapter alone, given its whole tensors.

peft does not only read the state dict: it runs the prompt encoder, and asks `modules_to_save` for theirs. Under an
engine those are collectives, so plain copies of these modules stand in for them.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

from quantshard.nn import key_prefix


@contextmanager
def plain_modules(model: torch.nn.Module, state_dict: Mapping[str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for path, holder in list(model.named_modules()):
            kind = path.rpartition(".")[2]
            if kind in ("prompt_encoder", "modules_to_save") and isinstance(holder, torch.nn.ModuleDict):
                stack.callback(holder._modules.update, dict(holder._modules))
                for name, module in list(holder.items()):
                    holder[name] = _plain(module, key_prefix(f"{path}.{name}"), state_dict)
        yield


def _plain(module: torch.nn.Module, prefix: str, state_dict: Mapping[str, object]) -> torch.nn.Module:
    module = module._modules.get("_fsdp_wrapped_module", module)
    is_fsdp2_unit = hasattr(module, "_get_fsdp_state")
    twin: torch.nn.Module = object.__new__(type(module).__bases__[-1] if is_fsdp2_unit else type(module))
    for name, value in vars(module).items():
        if name not in ("forward", "_compiled_call_impl") and f"{prefix}{name}" not in state_dict:
            vars(twin)[name] = copy.copy(value) if isinstance(value, list) else value  # An LSTM lists its weights.
    torch.nn.Module.__init__(twin)  # Drops the engine's hooks.
    twin.training = module.training
    twin._buffers.update(module._buffers)
    twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    twin._parameters.update({name: value for name, value in module._parameters.items() if name != "_flat_param"})
    for key, value in state_dict.items():
        name = key.removeprefix(prefix)
        if "." not in name and name != key and name not in twin._buffers and isinstance(value, torch.Tensor):
            setattr(twin, name, torch.nn.Parameter(value, requires_grad=False))
    for name, child in module.named_children():
        twin.add_module(name, _plain(child, f"{prefix}{name}.", state_dict))
    return twin
