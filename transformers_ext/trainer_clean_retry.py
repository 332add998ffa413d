"""With `auto_find_batch_size`, a retry gives the same run as starting with the smaller batch size.

Unpatched, Trainer retries with whatever the failed attempt left behind: FSDP in the middle of a step, and the weights
and optimizer state of the steps so far. Under FSDP1 it also strips the wrappers, which own the weights. And each rank
retries by itself, whether or not the others have run out of memory too.
"""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from quantshard import errors
from quantshard.distributed import Rendezvous, is_single_process, wait_seconds
from quantshard.engines.fsdp.reset import reset_interrupted_step
from quantshard.patching import Hook, Patch, Proceed, patcher

_WAIT_SECONDS = 60.0


def _train(proceed: Proceed, self: Any) -> object:
    from transformers import modeling_utils

    if not self.args.auto_find_batch_size:
        return proceed()
    attempts = _Attempts(self)
    with (
        patcher.wrapping(self, "_inner_training_loop", attempts.run),
        patcher.wrapping(self.callback_handler, "on_train_begin", attempts.begin),
        patcher.wrapping(modeling_utils, "extract_model_from_parallel", _keep_fsdp1),
    ):
        return proceed()


def _keep_fsdp1(unwrap: Proceed, model: torch.nn.Module, **options: object) -> object:
    """Keeps FSDP1's wrappers, which own the weights, when Trainer unwraps the model in order to wrap it again."""
    is_wrapped = any("_fsdp_wrapped_module" in module._modules for module in model.modules())
    return model if is_wrapped and options.get("recursive") else unwrap(model, **options)


class _Attempts:
    """The attempts of one `train` call. The first records the starting state, and each failed one restores it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._restore_optimizer: Callable[[], None] | None = None
        self._restore_generators: Callable[[], object] | None = None
        self._weights: list[torch.Tensor] = []

    def run(self, training_loop: Proceed, *args: object, **kwargs: object) -> object:
        """Runs one attempt. If it runs out of memory, restores the starting state before Trainer retries."""
        from accelerate.utils.memory import should_reduce_batch_size

        self._restore_optimizer = self._restore_optimizer or _record_optimizer(self._trainer)
        try:
            return training_loop(*args, **kwargs)
        except RuntimeError as error:
            if not should_reduce_batch_size(error):
                raise
            _require_all_ranks()
            if self._restore_generators:  # Training had begun.
                reset_interrupted_step(self._trainer.model)
                for tensor, value in zip(_trained_tensors(self._trainer.model), self._weights, strict=True):
                    tensor.copy_(value)
            elif self._trainer.is_fsdp_enabled:
                raise errors.UnsupportedSetupError(
                    "Memory ran out while FSDP was sharding the model or loading the checkpoint, so a smaller batch "
                    "cannot help. Use more GPUs, or offload parameters to the CPU."
                ) from error
            self._restore_optimizer()
            raise

    def begin(self, on_train_begin: Proceed, *args: object, **kwargs: object) -> object:
        """Records the weights and random generators, once the engine has sharded the model and loaded any checkpoint.

        On a retry, it restores the generators.
        """
        if self._restore_generators:
            self._restore_generators()
        else:
            self._weights = list(map(_to_cpu, _trained_tensors(self._trainer.model)))
            self._restore_generators = _record_generators(self._trainer.args.device)
        return on_train_begin(*args, **kwargs)


def _require_all_ranks() -> None:
    """Raise unless every rank has run out of memory, and no collective was started by only some of them."""

    def are_in_step(counts: list[dict[str, int]]) -> bool:
        first: dict[str, int] = {}
        return all(first.setdefault(group, count) == count for own in counts for group, count in own.items())

    if is_single_process():
        return
    counts = {
        f"{name} {torch.distributed.get_process_group_ranks(group)}": group._get_sequence_number_for_group()
        for group, name in torch.distributed.distributed_c10d._world.pg_names.items()
    }
    task, seconds = "retry with a smaller batch", wait_seconds() or _WAIT_SECONDS
    in_step = Rendezvous(task).exchange(task, counts, are_in_step, seconds)
    if not in_step:
        others = f"did not within {seconds:.0f} s" if in_step is None else "did so at another point of the step"
        raise errors.RankError(
            f"rank {torch.distributed.get_rank()} ran out of memory, but other ranks {others}. auto_find_batch_size "
            "can only retry if all ranks stop between the same two collectives. Start the job again with a smaller "
            "per_device_train_batch_size."
        )


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _trained_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    """What training changes: this rank's shards of the trainable parameters, and batch norm's statistics."""
    shards = [getattr(each, "_local_tensor", each).data for each in model.parameters() if each.requires_grad]
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return shards + [buffer for norm in norms for buffer in norm.buffers()]


def _record_optimizer(trainer: Any) -> Callable[[], None]:
    """Records the optimizer, scheduler, loss scale and callback state. The result restores them.

    An optimizer or scheduler that does not exist yet is restored as None, and Trainer creates it again.
    """
    optimizer, scheduler, scaler = trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler
    owners = [] if trainer.is_deepspeed_enabled else filter(None, (optimizer, scheduler, scaler))
    states = [(each, copy.deepcopy(tree_map_only(torch.Tensor, _to_cpu, each.state_dict()))) for each in owners]
    callbacks = [each for each in trainer.callback_handler.callbacks if callable(getattr(each, "from_state", None))]
    attributes = [copy.deepcopy(each.state().get("attributes", {})) for each in callbacks]

    def restore() -> None:
        trainer.optimizer, trainer.lr_scheduler = optimizer, scheduler
        for owner, state in states:
            owner.load_state_dict(copy.deepcopy(state))
        for callback, values in zip(callbacks, attributes, strict=True):
            vars(callback).update(copy.deepcopy(values))
        if scaler and scaler.is_enabled():
            scaler._per_optimizer_states.clear()  # It may have unscaled the failed step's gradients.

    return restore


def _record_generators(device: torch.device) -> Callable[[], object]:
    """Records the states of Python's, numpy's and torch's random generators. The result restores them."""
    import numpy

    backends: list[Any] = [
        each for each in (torch, getattr(torch, device.type, None)) if hasattr(each, "get_rng_state")
    ]
    states: list[Any] = [(random.setstate, random.getstate()), (numpy.random.set_state, numpy.random.get_state())]
    states += [(each.set_rng_state, each.get_rng_state()) for each in backends]
    return lambda: [set_state(state) for set_state, state in states]


PATCH = Patch(
    module=__name__,
    symptom="After auto_find_batch_size retries, FSDP2 silently trains nothing and FSDP1 crashes",
    links=("huggingface/transformers#34113",),
    needs=("accelerate",),
    uses=(
        "transformers.trainer:Trainer._inner_training_loop",
        "transformers.modeling_utils:extract_model_from_parallel",
        "torch.distributed.fsdp._runtime_utils:_post_backward_final_callback",
    ),
    landed=("transformers.trainer:CleanRetries",),
    hooks=(Hook("transformers.trainer:Trainer.train", _train),),
)
