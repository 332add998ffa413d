"""FSDP2, which takes a load's shards as its own, and all-gathers packed weights as bytes.

torch lays out each unit with placeholders on the meta device, and the shards then take their place. Its public
`fsdp_pre_all_gather` extension is not used, as it would make every shard a tensor subclass, in checkpoints too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard import ranges
from quantshard.distributed import Placement, Shard, ShardGroup, local_shard, materialize
from quantshard.engines.fsdp.common import Slot, holds_bytes, prepare_layer, slots
from quantshard.engines.sharding import scale_tensors
from quantshard.formats import format_of, is_packed
from quantshard.nn import show_packed
from quantshard.patching import patcher, scope

UNIT = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.__init__"
PREPARE_MODEL = "accelerate.accelerator:fsdp2_prepare_model"


def is_dtensor(tensor: object) -> bool:
    """Whether this is a DTensor, be it from FSDP2, tensor parallelism or expert parallelism."""
    return hasattr(tensor, "placements")


def units_of(state: Any) -> list[Any]:
    """The `FSDPParamGroup`s of an `FSDPState`. Older torch has at most one."""
    units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, units))


def padding(nbytes: float, rows: int, world_size: int) -> float:
    """The bytes that FSDP2 adds to a parameter of `nbytes`, so that each rank gets the same number of its `rows`."""
    return nbytes * (ranges.chunk_length(rows, world_size, 1) * world_size - rows) / rows


def own_slots(parameters: list[nn.Parameter], modules: list[nn.Module]) -> list[Slot]:
    """The slots in `modules` of the `parameters` that a unit manages."""
    managed = set(parameters)
    return [slot for module in modules for slot in slots(module) if slot[2] in managed]


def disguise_as_float(parameter: nn.Parameter) -> None:
    """View a packed uint8 weight as float8, for code that accepts only floats. `drop_disguise` undoes it."""
    if is_packed(parameter) and not parameter.is_floating_point():
        parameter._integer_dtype = parameter.dtype
        parameter.data = parameter.data.view(torch.float8_e5m2)


def drop_disguise(parameter: nn.Parameter) -> None:
    if dtype := vars(parameter).pop("_integer_dtype", None):
        parameter.data = parameter.data.view(dtype)


def adopt(own: list[Slot], mesh_info: object, device: torch.device, lay_out: Callable[..., list[Any]]) -> None:
    """Build a unit from the load's shards. Shards that do not match its mesh are all-gathered and sharded again.

    `lay_out` runs torch's constructor with some parameters replaced, and returns the unit's `FSDPParam`s.
    """
    for slot in own:
        prepare_layer(*slot)
        drop_disguise(slot[2])
    parameters = [parameter for _, _, parameter in own]
    matching = {parameter for parameter in parameters if _matches_mesh(local_shard(parameter), mesh_info)}
    materialize([*(p for p in parameters if p not in matching), *scale_tensors(parameters)], None)

    byte_parameters = {parameter for module, _, parameter in own if holds_bytes(module, parameter)}
    replaced = {(module, name): value for module, name, value in own if value in byte_parameters or value in matching}
    for (module, name), parameter in replaced.items():
        module._parameters[name] = _placeholder(parameter)
    for fsdp_param in lay_out({parameter: _placeholder(parameter) for parameter in replaced.values()}):
        parameter = replaced.get((fsdp_param._module_info.module, fsdp_param._module_info.param_name))
        if parameter is not None:
            _install_shard(fsdp_param, parameter, device)
            if parameter in byte_parameters:
                patcher.mix_in(fsdp_param, _GatheringBytes)


def _placeholder(parameter: nn.Parameter) -> nn.Parameter:
    """A meta parameter of the same shape, which is a float, as some torch releases require.

    A parameter always gets the same one, so that torch notices if two units have it.
    """
    new = nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)
    return vars(parameter).setdefault("_fsdp_placeholder", new)


def _matches_mesh(shard: Shard | None, mesh_info: Any) -> bool:
    """Whether this is the very shard that FSDP2 would give this rank."""
    if not (shard and hasattr(mesh_info, "shard_process_group") and shard.group.whole_rows and shard.fits_group):
        return False
    if shard.group.size == 1:
        return mesh_info.shard_mesh_size == 1
    ours = dist.get_process_group_ranks(shard.group.process_group or dist.group.WORLD)
    return dist.get_process_group_ranks(mesh_info.shard_process_group) == ours


def _install_shard(fsdp_param: Any, parameter: nn.Parameter, device: torch.device) -> None:
    """Put this rank's shard of `parameter` into an `FSDPParam` that was laid out for its placeholder."""
    from torch.distributed.tensor import DTensor

    rank, size = (
        getattr(fsdp_param.mesh_info, "shard_mesh_rank", 0),
        getattr(fsdp_param.mesh_info, "shard_mesh_size", 1),
    )
    home = parameter.device if parameter.is_meta else torch.device("cpu") if fsdp_param.offload_to_cpu else device
    group = ShardGroup(rank, size, device, home, whole_rows=True)
    shard = local_shard(parameter) or Placement(group).shard_of(parameter.data)
    padded = shard.local.to(home, copy=parameter.requires_grad)  # Training must not change earlier views.
    if fsdp_param.pin_memory:
        padded = padded.pin_memory()
    local = padded.view(fsdp_param.padded_sharded_param_size)[: fsdp_param.sharded_size[0]]

    layout = fsdp_param._sharding_spec
    spec = replace(layout, tensor_meta=layout.tensor_meta._replace(dtype=local.dtype))
    fsdp_param._sharding_spec, fsdp_param._sharded_param_data = spec, padded
    fsdp_param.sharded_param = nn.Parameter(DTensor(local, spec, requires_grad=False), parameter.requires_grad)
    fsdp_param._setattr_on_modules(fsdp_param.sharded_param)


class _GatheringBytes:
    """A mixin for the `FSDPParam` of a packed parameter, which is never cast and is all-gathered as bytes."""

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
        if self._module_info.param_name == "weight" and (quant_format := format_of(layer)):
            self._unsharded_param = quant_format.as_weight(layer, self._unsharded_param)

    @property
    def all_gather_inputs(self: Any) -> list[Tensor]:
        inputs = super().all_gather_inputs  # type: ignore[misc]
        if getattr(self.mesh_info, "shard_mesh_size", 1) == 1:  # On one rank FSDP2 makes a plain copy.
            return list(inputs)
        # One uint8 input has the unit all-gathered as bytes. A float copy would rewrite bytes that look like NaN.
        return [tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8) for tensor in inputs]

    def init_all_gather_outputs(
        self: Any, numels: list[int], dtypes: list[torch.dtype], *args: object, **kwargs: object
    ) -> None:
        dtype = self.sharded_param.dtype
        words = numels[0] * dtypes[0].itemsize // dtype.itemsize
        super().init_all_gather_outputs([words], [dtype], *args, **kwargs)  # type: ignore[misc]
