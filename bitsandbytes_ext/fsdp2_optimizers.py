"""bitsandbytes' optimizers train, save and resume under FSDP2, whose parameters are DTensors.

Each rank updates its own shards, and keeps their state as bitsandbytes would for plain tensors: in 8 bits, and paged.
The blocks of 8-bit state depend on where a tensor was cut. So a state dict has the moments in float32, sharded like
their parameter. That is the layout of bitsandbytes' 32-bit state, and torch can gather it or cut it anew.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bitsandbytes_ext import _moments
from quantshard.distributed import barrier
from quantshard.errors import UnsupportedSetupError
from quantshard.patching import Hook, Patch, Proceed, patcher, requirements

_BASE = "bitsandbytes.optim.optimizer:Optimizer8bit"
_UPDATERS = ("optimizer:Optimizer1State", "optimizer:Optimizer2State", "ademamix:AdEMAMix")
_MOMENTS = {"state1": ("absmax1", "qmap1"), "state2": ("absmax2", "qmap2")}
"""The key of each moment, with those of its scales and its table if it has 8 bits."""
_ELEMENTWISE = {"max_unorm": 0, "percentile_clipping": 100, "block_wise": True}
"""The settings with which an update needs no statistic of the full tensor. Newer releases have only the first."""


def _is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "placements")


@contextmanager
def _own_shard(optimizer: Any, parameter: Any) -> Iterator[Tensor]:
    """This rank's shard as a plain tensor, under which the optimizer finds the parameter's state."""
    shard = parameter._local_tensor.detach()
    optimizer.state[shard] = optimizer.state[parameter]
    try:
        yield shard
    finally:
        del optimizer.state[shard]


def _init_state(proceed: Proceed, self: Any, group: dict[str, Any], p: Any, gindex: int, pindex: int) -> None:
    """Creates the state of a shard. The size of the full tensor decides whether it has 8 bits."""
    if not _is_sharded(p):
        return proceed()
    config = self.get_config(gindex, pindex, group)
    for option, elementwise in _ELEMENTWISE.items():
        if config.get(option, elementwise) != elementwise:
            raise UnsupportedSetupError(
                f"{type(self).__name__} with {option}={config[option]} needs each tensor in full, but under FSDP2 a "
                "rank has only a shard. Use an optimizer without that option, such as AdamW8bit."
            )
    with _own_shard(self, p) as shard:
        # AdEMAMix's CUDA kernel gives its two averages a common scale if the first ends in the middle of a block.
        mixes_scales = self.optimizer_name == "ademamix" and shard.numel() % _moments.BLOCK
        config["min_8bit_size"] = math.inf if p.numel() < config["min_8bit_size"] or mixes_scales else 1
        with patcher.overriding(self, get_config=lambda *place: config):
            proceed(p=shard)


def _update_step(proceed: Proceed, self: Any, p: Any) -> None:
    if not _is_sharded(p):
        return proceed()
    gradient = p.grad if p.grad.placements == p.placements else p.grad.redistribute(placements=p.placements)
    with _own_shard(self, p) as shard:
        if not shard.numel():  # CUDA cannot launch a kernel on nothing.
            self.state[p]["step"] += 1
            return
        shard.grad = gradient.to_local()
        proceed(p=shard)
        if not p._local_tensor.is_contiguous():  # Then a copy was updated.
            p._local_tensor.copy_(shard)


def _sharded_parameters(optimizer: Any, state_dict: dict[str, Any]) -> Iterator[tuple[object, Any, int, int]]:
    """Each sharded parameter that has a state in `state_dict`: its key there, itself, and its place in the groups."""
    for gindex, (group, saved) in enumerate(zip(optimizer.param_groups, state_dict["param_groups"], strict=False)):
        for pindex, (parameter, key) in enumerate(zip(group["params"], saved["params"], strict=False)):
            if _is_sharded(parameter) and state_dict["state"].get(key):
                yield key, parameter, gindex, pindex


def _state_dict(proceed: Proceed, self: Any) -> dict[str, Any]:
    state_dict = proceed()
    for key, parameter, *_ in _sharded_parameters(self, state_dict):
        state = self.state[parameter]
        moments = {name: _read_moment(state, name, parameter) for name in _MOMENTS if name in state}
        state_dict["state"][key] = {"step": state["step"], **moments}
    return state_dict


def _read_moment(state: dict[str, Any], name: str, parameter: Any) -> Tensor:
    """A moment as a float32 DTensor."""
    from torch.distributed.tensor import DTensor, Shard

    values = state[name].to(parameter.device)  # A paged tensor counts as being on the CPU.
    if values.dtype == torch.uint8:
        values = _moments.decode(values, *(state[key] for key in _MOMENTS[name]))
    added = values.dim() - parameter.dim()  # AdEMAMix stacks two averages.
    placements = [Shard(each.dim + 1) if added and each.is_shard() else each for each in parameter.placements]
    full = torch.empty(*values.shape[:added], *parameter.shape, device="meta")
    return DTensor.from_local(values, parameter.device_mesh, placements, shape=full.shape, stride=full.stride())


@torch.no_grad()
def _load_state_dict(proceed: Proceed, self: Any, state_dict: dict[str, Any]) -> None:
    """Loads the moments of sharded parameters into the optimizer's own buffers, so that paged ones stay paged."""
    entries = list(_sharded_parameters(self, state_dict))
    if not entries:
        return proceed()
    states = state_dict["state"]
    saved = {key: states[key] for key, *_ in entries}
    is_foreign = any(not _fits(saved[key], parameter) for key, parameter, *_ in entries)
    if barrier("load an optimizer's state", is_foreign):  # Of a full state dict, only rank 0 sees every key.
        raise UnsupportedSetupError(
            f"This state of {type(self).__name__} was saved without FSDP2, or in one file for each of another number "
            "of ranks. Resume with the set-up that saved it, or start a new run from the saved adapter."
        )
    earlier = self.state
    proceed(state_dict={**state_dict, "state": {key: states[key] for key in states if key not in saved}})
    self.check_overrides()
    for key, parameter, gindex, pindex in entries:
        state = self.state[parameter] = earlier[parameter]
        if not state:
            self.init_state(self.param_groups[gindex], parameter, gindex, pindex)
        state["step"] = saved[key]["step"]
        for name in _MOMENTS.keys() & state.keys():
            _write_moment(state, name, saved[key][name].to_local().to(parameter.device))


def _fits(saved: dict[str, Any], parameter: Any) -> bool:
    """Whether a parameter's saved state has only float moments, sharded over as many ranks as it is."""
    mesh = getattr(saved.get("state1"), "device_mesh", None)
    return saved.keys() <= {"step", *_MOMENTS} and mesh is not None and mesh.shape == parameter.device_mesh.shape


def _write_moment(state: dict[str, Any], name: str, values: Tensor) -> None:
    if state[name].dtype == torch.uint8:
        scales, table = (state[key] for key in _MOMENTS[name])
        values, new_scales = _moments.encode(values, table)
        scales.copy_(new_scales.view_as(scales))
    state[name].copy_(values)


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP2, 8-bit and paged optimizers fail in their first step",
    links=("bitsandbytes-foundation/bitsandbytes#1633",),
    needs=(requirements.FSDP2_TORCH,),
    proposed_to="bitsandbytes",
    hooks=(
        *(Hook(f"bitsandbytes.optim.{name}.init_state", _init_state) for name in _UPDATERS),
        *(Hook(f"bitsandbytes.optim.{name}.update_step", _update_step) for name in _UPDATERS),
        Hook(f"{_BASE}.state_dict", _state_dict),
        Hook(f"{_BASE}.load_state_dict", _load_state_dict),
    ),
)
