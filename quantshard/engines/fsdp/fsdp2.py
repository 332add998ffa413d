"""FSDP2. It lays out stand-ins, takes the shares as its own shards, and moves packed weights as bytes.

Its public `fsdp_pre_all_gather` extension would make every shard a tensor subclass, in checkpoints too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard.distributed import Placement, Shard, ShardGroup, local_shard, materialize
from quantshard.engines.fsdp.common import Fsdp, Slot, holds_bytes, prepare_layer, slots
from quantshard.engines.sharding import scale_tensors
from quantshard.formats import format_of, is_packed
from quantshard.nn import show_packed
from quantshard.patching import patcher, scope

UNIT = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.__init__"
PREPARE_MODEL = "accelerate.accelerator:fsdp2_prepare_model"


class Fsdp2(Fsdp):
    def has_sharded(self, model: nn.Module) -> bool:
        return any(hasattr(module, "_get_fsdp_state") for module in model.modules()) or super().has_sharded(model)

    def holds(self, tensor: object) -> bool:
        return hasattr(tensor, "placements")

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


FSDP2 = Fsdp2()


def own_slots(parameters: list[nn.Parameter], modules: list[nn.Module]) -> list[Slot]:
    managed = set(parameters)
    return [slot for module in modules for slot in slots(module) if slot[2] in managed]


def disguise_as_float(parameter: nn.Parameter) -> None:
    if is_packed(parameter) and not parameter.is_floating_point():
        parameter._integer_dtype = parameter.dtype
        parameter.data = parameter.data.view(torch.float8_e5m2)


def drop_disguise(parameter: nn.Parameter) -> None:
    if dtype := vars(parameter).pop("_integer_dtype", None):
        parameter.data = parameter.data.view(dtype)


def adopt(own: list[Slot], mesh_info: object, device: torch.device, lay_out: Callable[..., list[Any]]) -> None:
    """`lay_out` builds the unit with some parameters replaced, and returns FSDP2's record of each parameter."""
    for slot in own:
        prepare_layer(*slot)
        drop_disguise(slot[2])
    parameters = [parameter for _, _, parameter in own]
    fitting = {parameter for parameter in parameters if _fits(local_shard(parameter), mesh_info)}
    materialize([*(p for p in parameters if p not in fitting), *scale_tensors(parameters)], None)

    raw = {parameter for module, _, parameter in own if holds_bytes(module, parameter)}
    replaced = {(module, name): value for module, name, value in own if value in raw or value in fitting}
    for (module, name), parameter in replaced.items():
        module._parameters[name] = _stand_in(parameter)
    for record in lay_out({parameter: _stand_in(parameter) for parameter in replaced.values()}):
        parameter = replaced.get((record._module_info.module, record._module_info.param_name))
        if parameter is not None:
            _install_shard(record, parameter, device)
            if parameter in raw:
                patcher.mix_in(record, _MovingBytes)


def _stand_in(parameter: nn.Parameter) -> nn.Parameter:
    """A float, as some torch releases require. Always the same one, so that torch notices if two units share it."""
    new = nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)
    return vars(parameter).setdefault("_fsdp_stand_in", new)


def _fits(shard: Shard | None, mesh_info: Any) -> bool:
    if not (shard and hasattr(mesh_info, "shard_process_group") and shard.group.whole_rows and shard.fits_group):
        return False
    if shard.group.size == 1:
        return mesh_info.shard_mesh_size == 1
    ours = dist.get_process_group_ranks(shard.group.process_group or dist.group.WORLD)
    return dist.get_process_group_ranks(mesh_info.shard_process_group) == ours


def _install_shard(record: Any, parameter: nn.Parameter, device: torch.device) -> None:
    from torch.distributed.tensor import DTensor

    rank, size = getattr(record.mesh_info, "shard_mesh_rank", 0), getattr(record.mesh_info, "shard_mesh_size", 1)
    home = parameter.device if parameter.is_meta else torch.device("cpu") if record.offload_to_cpu else device
    group = ShardGroup(rank, size, device, home, whole_rows=True)
    shard = local_shard(parameter) or Placement(group).shard_of(parameter.data)
    padded = shard.local.to(home, copy=parameter.requires_grad)  # Training must not reach views from before.
    if record.pin_memory:
        padded = padded.pin_memory()
    local = padded.view(record.padded_sharded_param_size)[: record.sharded_size[0]]

    layout = record._sharding_spec
    spec = replace(layout, tensor_meta=layout.tensor_meta._replace(dtype=local.dtype))
    record._sharding_spec, record._sharded_param_data = spec, padded
    record.sharded_param = nn.Parameter(DTensor(local, spec, requires_grad=False), parameter.requires_grad)
    record._setattr_on_modules(record.sharded_param)


class _MovingBytes:
    """For FSDP2's record of a packed parameter."""

    def reset_sharded_param(self: Any) -> None:
        with scope.setting(show_packed, True):  # It reads the parameter back through the layer's attribute.
            super().reset_sharded_param()  # type: ignore[misc]

    def init_dtype_attrs(self: Any, mp_policy: object) -> None:
        super().init_dtype_attrs(mp_policy)  # type: ignore[misc]
        self.param_dtype = None

    def init_unsharded_param(self: Any) -> None:
        if hasattr(self, "_unsharded_param"):
            return
        super().init_unsharded_param()  # type: ignore[misc]
        layer = self._module_info.module
        if self._module_info.param_name == "weight" and (found := format_of(layer)):
            self._unsharded_param = found.as_weight(layer, self._unsharded_param)

    @property
    def all_gather_inputs(self: Any) -> list[Tensor]:
        inputs = super().all_gather_inputs  # type: ignore[misc]
        if getattr(self.mesh_info, "shard_mesh_size", 1) == 1:  # Nothing travels: FSDP2 makes a plain copy.
            return list(inputs)
        # One uint8 input makes the whole unit travel as bytes. A float copy rewrites words that look like NaN.
        return [tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8) for tensor in inputs]

    def init_all_gather_outputs(
        self: Any, numels: list[int], dtypes: list[torch.dtype], *args: object, **kwargs: object
    ) -> None:
        dtype = self.sharded_param.dtype
        words = numels[0] * dtypes[0].itemsize // dtype.itemsize
        super().init_all_gather_outputs([words], [dtype], *args, **kwargs)  # type: ignore[misc]
