"""Has ZeRO-3 gather for the adapters that peft puts on parameters: on stacks of experts, and on routers."""

from typing import Any

from torch import nn

from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import has_packed
from quantshard.patching import after


def _register_external_parameters(self: Any, model: nn.Module) -> None:
    """Register what each `ParamWrapper` reads as its external parameters.

    It reads them without calling their modules, and ZeRO-3 gathers only when a module is called.
    """
    from deepspeed import zero

    if self.zero_optimization_partition_weights() and has_packed(model):
        for wrapper in (module for module in model.modules() if type(module).__name__ == "ParamWrapper"):
            read = *wrapper.lora_A.parameters(), *wrapper.lora_B.parameters(), wrapper.get_param()
            for parameter in (each for each in read if isinstance(each, nn.Parameter)):
                zero.register_external_parameter(wrapper, parameter)


HOOK = after(zero3.CONFIGURE_MODEL, _register_external_parameters, beside="keep_packed_bytes")
