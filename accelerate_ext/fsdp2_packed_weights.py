"""FSDP2 shards 4-bit weights of any storage dtype, and moves them as bytes."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from accelerate_ext._units import FSDP2_UNIT, holds_bytes, prepare_layer, slots
from quantshard.ledger import wrapping
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.deferred import defer, materialize, share_in
from quantshard.sharding.share import ShardGroup, Share

PREPARE_MODEL = "accelerate.accelerator:fsdp2_prepare_model"
_BYTE_FLOAT = torch.float8_e5m2


def _prepare_model(original: Original, accelerator: Any, model: torch.nn.Module) -> Any:
    """accelerate leaves integer 4-bit weights unsharded, so it gets to see them as one-byte floats."""
    for parameter in model.parameters():
        if packed.quant_state(parameter) is not None and not parameter.is_floating_point():
            parameter.quant_storage = parameter.dtype
            _view(parameter, _BYTE_FLOAT)
    try:
        with wrapping(model, "to", functools.partial(_cast_numbers_only, model)):
            return original(accelerator, model)
    finally:
        for parameter in model.parameters():  # Those of ignored modules.
            _restore_dtype(parameter)


def _cast_numbers_only(model: torch.nn.Module, to: Original, *args: Any, **kwargs: Any) -> Any:
    """For mixed precision, some releases upcast the whole sharded model."""
    weights = {layer.weight for _, layer in packed.quantized_layers(model)}
    if not weights or args != (torch.float32,):
        return to(*args, **kwargs)
    return model._apply(
        lambda tensor: tensor.float() if tensor.is_floating_point() and tensor not in weights else tensor
    )


def _view(parameter: Any, dtype: torch.dtype) -> None:
    if share := share_in(parameter):
        defer(parameter, replace(share, local=share.local.view(dtype)))
    else:
        parameter.data = parameter.data.view(dtype)


def _restore_dtype(parameter: Any) -> None:
    if parameter.dtype == _BYTE_FLOAT and packed.quant_state(parameter) is not None:
        _view(parameter, parameter.quant_storage)


def _make_unit(
    original: Original,
    unit: Any,
    params: list[Any],
    modules: Any,
    mesh_info: Any,
    post_forward_mesh_info: Any,
    device: torch.device,
    shard_placement_fn: Any,
    *args: Any,
) -> None:
    managed = set(params)
    own = [slot for module in modules for slot in slots(module) if slot[2] in managed]
    for slot in own:
        prepare_layer(*slot)
        _restore_dtype(slot[2])
    fitting = {p for p in params if (share := share_in(p)) and not shard_placement_fn and _fits(share, mesh_info)}
    materialize((parameter for parameter in params if parameter not in fitting), None)

    # FSDP2 lays out a stand-in, which costs no memory and is a float, as some torch releases require.
    raw = {parameter for module, _, parameter in own if holds_bytes(module, parameter)}
    stand_ins = {parameter: _stand_in(parameter) for parameter in params if parameter in raw or parameter in fitting}
    replaced = {(module, name): parameter for module, name, parameter in own if parameter in stand_ins}
    for (module, name), parameter in replaced.items():
        module._parameters[name] = stand_ins[parameter]
    params = [stand_ins.get(parameter, parameter) for parameter in params]
    original(unit, params, modules, mesh_info, post_forward_mesh_info, device, shard_placement_fn, *args)

    for fsdp_param in unit.fsdp_params:
        parameter = replaced.get((fsdp_param._module_info.module, fsdp_param._module_info.param_name))
        if parameter is not None:
            _install_share(fsdp_param, parameter, device)
            if parameter in raw:
                fsdp_param.__class__ = _moving_bytes(fsdp_param.__class__)


def _stand_in(parameter: Any) -> torch.nn.Parameter:
    """Always the same one, so that torch still notices a parameter that two units share."""
    new = torch.nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)
    return vars(parameter).setdefault("_fsdp_stand_in", new)


def _fits(share: Share, mesh_info: Any) -> bool:
    if not (share.group.whole_rows and hasattr(mesh_info, "shard_process_group")):
        return False
    first = dist.get_rank() - share.group.rank
    return dist.get_process_group_ranks(mesh_info.shard_process_group) == [*range(first, first + share.group.size)]


def _install_share(fsdp_param: Any, parameter: Any, device: torch.device) -> None:
    from torch.distributed.tensor import DTensor

    info = fsdp_param.mesh_info
    rank, size = getattr(info, "shard_mesh_rank", 0), getattr(info, "shard_mesh_size", 1)
    home = parameter.device if parameter.is_meta else torch.device("cpu") if fsdp_param.offload_to_cpu else device
    share = share_in(parameter) or ShardGroup(rank, size, device, home, whole_rows=True).share_of(parameter.data)
    padded = share.local.to(home)
    if fsdp_param.pin_memory:
        padded = padded.pin_memory()
    local = padded.view(fsdp_param.padded_sharded_param_size)[: fsdp_param.sharded_size[0]]

    layout = fsdp_param._sharding_spec
    spec = replace(layout, tensor_meta=layout.tensor_meta._replace(dtype=local.dtype))
    fsdp_param._sharding_spec, fsdp_param._sharded_param_data = spec, padded
    fsdp_param.sharded_param = torch.nn.Parameter(DTensor(local, spec, requires_grad=False), parameter.requires_grad)
    fsdp_param._setattr_on_modules(fsdp_param.sharded_param)


@functools.cache
def _moving_bytes(base: Any) -> type:
    class PackedParam(base):
        def init_dtype_attrs(self, mp_policy: Any) -> None:
            super().init_dtype_attrs(mp_policy)
            self.param_dtype = None

        @property
        def all_gather_inputs(self) -> list[torch.Tensor]:
            if getattr(self.mesh_info, "shard_mesh_size", 1) == 1:  # Nothing travels: FSDP2 makes a plain copy.
                return list(super().all_gather_inputs)
            # One uint8 input makes the whole unit travel as bytes. A float copy rewrites words that look like NaN.
            return [tensor.view(torch.uint8) for tensor in super().all_gather_inputs]

        def init_all_gather_outputs(self, numels: list[int], dtypes: Any, *args: Any, **kwargs: Any) -> None:
            dtype = self.sharded_param.dtype
            words = numels[0] * dtypes[0].itemsize // dtype.itemsize
            super().init_all_gather_outputs([words], [dtype], *args, **kwargs)

    return PackedParam


_FSDP_PARAM = "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam"

PATCH = Patch(
    id="fsdp2_packed_weights",
    library="accelerate",
    symptom="FSDP2 corrupts 4-bit weights in float storage, and does not shard those in uint8",
    links=("bitsandbytes-foundation/bitsandbytes#1945", "huggingface/accelerate#3983"),
    needs=("bitsandbytes", "torch"),
    uses=tuple(
        f"{_FSDP_PARAM}.{name}"
        for name in ("init_dtype_attrs", "all_gather_inputs", "init_all_gather_outputs", "_setattr_on_modules")
    ),
    landed="accelerate.utils.fsdp_4bit:fsdp2_restore",
    hooks=(
        Hook(FSDP2_UNIT, _make_unit, ("params", "modules", "mesh_info", "device", "shard_placement_fn")),
        Hook(PREPARE_MODEL, _prepare_model, ("accelerator", "model"), "accelerate>=1.6"),
    ),
)
