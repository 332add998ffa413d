"""What FSDP1 and FSDP2 both need to know about the parameters that they are about to shard.

The hooks sit in torch, below accelerate, because TRL and users also call FSDP directly.
"""

from collections.abc import Iterator
from typing import Any

import torch

from quantshard.errors import UnsupportedSetupError
from quantshard.sharding import packed
from quantshard.sharding.scales import Scales

FSDP1_UNIT = "torch.distributed.fsdp.fully_sharded_data_parallel:_init_param_handle_from_module"
FSDP2_UNIT = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.__init__"

Slot = tuple[torch.nn.Module, str, Any]


def slots(root: torch.nn.Module) -> Iterator[Slot]:
    """(module, name, parameter) for the parameters below `root`, outside nested FSDP1 units."""
    for name, parameter in root._parameters.items():
        if parameter is not None and not getattr(parameter, "_fsdp_flattened", False):
            yield root, name, parameter
    for child in root.children():
        if not hasattr(child, "_fsdp_wrapped_module"):
            yield from slots(child)


def holds_bytes(module: torch.nn.Module, parameter: Any) -> bool:
    return packed.quant_state(parameter) is not None or isinstance(module, Scales)


def prepare_layer(module: Any, name: str, parameter: Any) -> None:
    """Refuse what FSDP would get wrong, and ready a 4-bit layer for a weight that is a plain tensor."""
    kind = type(parameter).__name__
    if kind == "Int8Params" and not parameter.has_fp16_weights:
        raise UnsupportedSetupError(
            "FSDP cannot shard 8-bit bitsandbytes weights. Use load_in_4bit=True, or DeepSpeed ZeRO-3."
        )
    if kind == "Params4bit" and not parameter.bnb_quantized:
        raise UnsupportedSetupError(
            "FSDP was applied to 4-bit layers before they were quantized, as distributed_config does. Configure FSDP "
            "through accelerate or Trainer instead, or call fully_shard after from_pretrained."
        )
    if packed.quant_state(parameter) is not None and name == "weight":
        module.quant_state, module._wrapped_by_fsdp = parameter.quant_state, True
        module._register_load_state_dict_pre_hook(_ignore_scales)
        packed.keep_row_layout(module)


def _ignore_scales(state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    """A 4-bit layer saves its scales, but cannot load them."""
    for key in packed.scale_keys(prefix):
        state_dict.pop(key, None)
