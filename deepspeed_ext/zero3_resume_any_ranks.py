"""A ZeRO-3 checkpoint resumes on another number of ranks.

DeepSpeed can do that from a universal checkpoint, so one is made in a temporary folder and loaded instead. Its loader
leaves out frozen parameters and gives every parameter group the first one's settings, so both are restored here.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from deepspeed_ext import _data_position, _universal, _zero3_files
from deepspeed_ext._zero3_files import model_file, optimizer_file, read
from quantshard.distributed import Rendezvous
from quantshard.errors import UnsupportedSetupError
from quantshard.log import logger
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, patcher, requirements

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_ZERO = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_CONVERTER = "deepspeed>=0.18.4"


@contextmanager
def _together() -> Iterator[Rendezvous]:
    """If one rank raises in this block, the others raise at their next exchange."""
    rendezvous = Rendezvous("resume from a checkpoint")
    try:
        yield rendezvous
    except Exception as error:
        rendezvous.fail(error)
        raise


def _load_checkpoint(
    proceed: Proceed, self: Any, load_dir: str, tag: object, load_optimizer_states: bool, load_module_only: bool
) -> object:
    world = torch.distributed.get_world_size()
    is_plain_zero3 = self.zero_optimization_partition_weights() and self.seq_dp_world_size == world
    wants_optimizer = load_optimizer_states and not load_module_only and hasattr(self.optimizer, "fp16_groups")
    if not (is_plain_zero3 and wants_optimizer) or self.has_moe_layers or self.load_universal_checkpoint():
        return proceed()
    with _together() as rendezvous:
        saved = _zero3_files.summary(rendezvous, load_dir, tag)
    if saved is None or saved.ranks == world:
        return proceed()
    folder = Path(load_dir, saved.tag)
    with _together() as rendezvous:
        cause = rendezvous.exchange("check the checkpoint", _obstacle(self, folder, saved.ranks), _first)
        if not cause:
            return _load_converted(proceed, self, rendezvous, folder, saved.ranks)
    raise UnsupportedSetupError(
        f"{load_dir} was saved on {saved.ranks} ranks and cannot be converted for {world}: {cause}. "
        f"Resume on {saved.ranks} ranks, or start a new run from the saved weights."
    )


def _first(causes: list[str]) -> str:
    return next(filter(None, causes), "")


def _obstacle(engine: Any, folder: Path, ranks: int) -> str:
    """Why this rank cannot resume, or an empty string. Only rank 0 looks inside the files."""
    if not requirements.is_installed(_CONVERTER):
        return f"that needs {_CONVERTER}"
    if engine.optimizer.swap_optimizer:
        return "the optimizer is offloaded to NVMe"
    own = torch.distributed.get_rank()
    present = {file.name.removeprefix("bf16_") for file in folder.glob("*.pt")}
    for file in (name for rank in range(ranks) for name in _zero3_files.names(rank)):
        if file not in present:
            return f"rank {own} does not find {file} (every host needs the files of all ranks)"
    shapes = _universal.shapes_in(engine._get_zero_param_shapes())
    return "" if own else _universal.obstacle(folder, ranks, shapes, len(engine.optimizer.optimizer.param_groups))


def _load_converted(load: Proceed, engine: Any, rendezvous: Rendezvous, folder: Path, ranks: int) -> object:
    def finish(all_gather: Proceed) -> None:
        """DeepSpeed's load ends with its only collective."""
        _restore_groups(engine.optimizer, read(optimizer_file(folder, 0))["optimizer_state_dict"])
        _restore_untrained(engine, folder, ranks)
        rendezvous.exchange("load the converted checkpoint")
        all_gather()

    if torch.distributed.get_rank() == 0:
        logger.info("quantshard: converting %s, which was saved on %d ranks, in a temporary folder", folder, ranks)
    with (
        _universal.converted(rendezvous, folder, ranks) as converted,
        patcher.overriding(engine, load_universal_checkpoint=lambda: True),
        patcher.wrapping(engine.optimizer, "checkpoint_event_epilogue", finish),
    ):
        _, client_state = load(load_dir=str(converted), tag=_universal.TAG)
    return str(model_file(folder, 0)), client_state


def _restore_groups(zero: Any, saved: dict[str, Any]) -> None:
    """Gives each group its own saved settings, and each subgroup its own step count, through `load_state_dict`."""
    optimizer = zero.optimizer
    names = _universal.BITSANDBYTES_NAMES if type(optimizer).__module__.startswith("bitsandbytes.") else {}
    zero._set_fp32_optimizer_param_groups()
    loaded = optimizer.state_dict()
    zero._clear_fp32_optimizer_param_groups()
    for group, settings in zip(loaded["param_groups"], saved["optimizer_state_dict"]["param_groups"], strict=True):
        group.update(copy.deepcopy(settings), params=group["params"])
    loaded["state"] = {
        index: {names.get(key, key): value for key, value in state.items()} | {"step": copy.deepcopy(state["step"])}
        for index, state in loaded["state"].items()
        if state
    }
    zero._set_fp32_optimizer_param_groups()
    optimizer.load_state_dict(loaded)
    zero._clear_fp32_optimizer_param_groups()


def _restore_untrained(engine: Any, folder: Path, ranks: int) -> None:
    """Loads the buffers and any frozen parameters. Quantized weights stay as they are, together with their scales."""
    saved = functools.cache(lambda rank: read(model_file(folder, rank)))
    fragments = None
    if names := saved(0).get("frozen_param_fragments"):
        quantized = {weight.key for weight in quantized_weights(engine.module)}
        fragments = {
            name: parameter.ds_tensor if name in quantized else _cut_anew(saved, ranks, name, parameter)
            for name, parameter in engine.module.named_parameters()
            if name in names
        }
    buffers = {name: tensor for name, tensor in saved(0)["module"].items() if name in saved(0)["buffer_names"]}
    engine.load_module_state_dict({"module": buffers, "frozen_param_fragments": fragments}, strict=False)


def _cut_anew(saved: Proceed, ranks: int, name: str, parameter: Any) -> torch.Tensor:
    """This rank's partition of a frozen parameter, from the saved partitions that overlap it."""
    first, size = saved(0)["frozen_param_fragments"][name], parameter.ds_tensor.ds_numel
    if (shape := saved(0)["frozen_param_shapes"][name]) != parameter.ds_shape:
        raise ValueError(f"{name} is {list(shape)} in the checkpoint, but {list(parameter.ds_shape)} in this model")
    partition, start = first.new_zeros(size), torch.distributed.get_rank() * size
    for rank in range(ranks):
        offset = rank * len(first)
        low, high = max(start, offset), min(start + size, offset + len(first), parameter.ds_numel)
        if low < high:
            fragment = saved(rank)["frozen_param_fragments"][name]
            partition[low - start : high - start] = fragment[low - offset : high - offset]
    return partition


def _train(proceed: Proceed, self: Any, resume_from_checkpoint: str | None) -> object:
    if not (resume_from_checkpoint and self.is_deepspeed_enabled):
        return proceed()
    if self.accelerator.state.deepspeed_plugin.zero_stage != 3:
        return proceed()
    with _together() as rendezvous:
        saved = _zero3_files.summary(rendezvous, resume_from_checkpoint)
    return _data_position.train_from(saved, self, proceed) if saved else proceed()


PATCH = Patch(
    module=__name__,
    symptom="A ZeRO-3 checkpoint does not resume on another number of ranks",
    links=("deepspeedai/DeepSpeed#5405",),
    uses=(
        f"{_ENGINE}._get_zero_param_shapes",
        f"{_ZERO}._set_fp32_optimizer_param_groups",
        f"{_ZERO}._clear_fp32_optimizer_param_groups",
    ),
    proposed_to="deepspeed",
    hooks=(
        Hook(f"{_ENGINE}.load_checkpoint", _load_checkpoint),
        Hook("transformers.trainer:Trainer._inner_training_loop", _train, "transformers"),
    ),
)
