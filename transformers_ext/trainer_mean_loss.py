"""Trainer scales the loss correctly for a model that ignores `num_items_in_batch`.

Trainer assumes that a model whose `forward` takes `**kwargs` divides its summed loss by that count, which covers all
ranks and accumulation steps. Most heads return the mean over their own batch instead. Their loss and gradients are
then too large by the number of ranks times the number of accumulation steps. The same goes for an MoE router loss.

A signature does not show whether a model uses the count. So the first batch passes it as a tensor that records its
uses.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from quantshard.patching import Hook, Patch, Proceed, patcher

_COPIES = ("to", "detach", "clone", "contiguous")
_METADATA = ("__get__", "dim", "size", "numel", "is_floating_point", "is_complex")
_PASSED_THROUGH = ("ToCopyBackward0", "MulBackward0")  # accelerate's cast, and Trainer's factor for the ranks.
_SUM = 2  # `reduction="sum"`, as autograd saves it.


class _WatchedCount(torch.Tensor):
    """Appends to `uses` whenever its value, or that of a copy, is read. DDP and FSDP only move and inspect it."""

    uses: list[str]

    @classmethod
    def of(cls, count: torch.Tensor, uses: list[str]) -> "_WatchedCount":
        watched = torch.Tensor.as_subclass(count, cls)
        watched.uses = uses
        return watched

    def as_subclass(self, cls: type) -> torch.Tensor:
        self.uses.append("as_subclass")  # It bypasses `__torch_function__`, and the result is not watched.
        return super().as_subclass(cls)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func.__name__ in _COPIES and isinstance(args[0], cls):
            return cls.of(result, args[0].uses)
        if func.__name__ not in _METADATA or isinstance(result, torch.Tensor):
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, cls):
                    argument.uses.append(func.__name__)
        return result


def _compute_loss(
    proceed: Proceed,
    self: Any,
    model: torch.nn.Module,
    inputs: Mapping[str, Any],
    return_outputs: bool,
    num_items_in_batch: Any,
) -> object:
    """Finds out on the first batch how the model reduces its loss, and rescales a mean by this batch's label count."""
    is_passed_on = num_items_in_batch is not None and self.model_accepts_loss_kwargs and "labels" in inputs
    # DataParallel copies the count to its replicas in C++, where a use would go unseen.
    if not is_passed_on or self.compute_loss_func is not None or self.args.n_gpu > 1:
        return proceed()
    labels, proceed = _counted_labels(self, inputs), functools.partial(proceed, return_outputs=True)
    kinds = vars(self).setdefault("_watched_loss_kinds", {})  # By whether the model is training.
    if model.training in kinds:
        loss, outputs = proceed()
    else:
        count = _WatchedCount.of(torch.as_tensor(num_items_in_batch), [])
        loss, outputs = _watch(proceed, self, model, inputs, count)
        if "as_subclass" in count.uses:  # This Trainer watches the count itself.
            kinds[model.training] = "scaled"
        elif count.uses and not _replaces_the_loss(self.model):
            kinds[model.training] = "uses the count"
        else:  # An evaluation has no graph.
            kinds[model.training] = "sum" if kinds.get(True) == "sum" or _is_a_sum(loss, self.model) else "mean"

    def label_fraction() -> torch.Tensor:
        """This batch's fraction of the labels of all ranks and accumulation steps."""
        return (labels.ne(-100).sum().to(loss.device) / num_items_in_batch).nan_to_num(0)

    if kinds[model.training] == "mean":
        loss = torch.where(label_fraction() > 0, loss * label_fraction(), 0)  # The mean over no labels is NaN.
        if getattr(self, "loss_is_scaled_for_ga", None) is False and model.training:
            loss = loss * self.current_gradient_accumulation_steps  # `training_step` will divide by it.
    elif kinds[model.training] != "scaled" and (router_loss := _router_loss(self, outputs)) is not None:
        loss = loss + router_loss.to(loss.device) * (label_fraction() - 1)
    return (loss, outputs) if return_outputs else loss


def _is_a_sum(loss: torch.Tensor, model: torch.nn.Module) -> bool:
    """Whether the loss is a sum, which needs no rescaling. Its last autograd node, before the engines' own, tells."""
    node, index = loss.grad_fn, loss.output_nr
    while node and (isinstance(node, BackwardCFunction) or node.name() in _PASSED_THROUGH):
        node, index = node.next_functions[index] if index < len(node.next_functions) else (None, 0)
    is_reduced_by_sum = node and (node.name() == "SumBackward0" or getattr(node, "_saved_reduction", None) == _SUM)
    return bool(is_reduced_by_sum) or _is_summed_ctc(model)


def _is_summed_ctc(model: torch.nn.Module) -> bool:
    """Whether a CTC head is configured to sum its loss. This works without an autograd graph, as in evaluation."""
    heads = (each for each in model.modules() if type(each).__name__.endswith("ForCTC"))
    return any(getattr(each.config, "ctc_loss_reduction", None) == "sum" for each in heads)


def _router_loss(trainer: Any, outputs: Any) -> torch.Tensor | None:
    """The part of Trainer's loss that balances the experts. It is a mean, even if the rest has used the count."""
    if not isinstance(getattr(outputs, "aux_loss", None), torch.Tensor) or trainer.label_smoother is not None:
        return None
    config = trainer.accelerator.unwrap_model(trainer.model).config.get_text_config()
    ranks = trainer.accelerator.num_processes // getattr(trainer, "get_tp_size", lambda: 1)()
    coefficient = getattr(config, "router_aux_loss_coef", 0.0)
    return outputs.aux_loss * coefficient * (ranks if trainer.args.average_tokens_across_devices else 1)


def _watch(
    proceed: Proceed, trainer: Any, model: torch.nn.Module, inputs: Mapping[str, Any], count: _WatchedCount
) -> Any:
    """Computes the loss with the watched count. Compiled code cannot take it, so it gets an extra eager pass first."""
    compiled = [
        (module, name, original)
        for module in model.modules()
        for name in ("forward", "_compiled_call_impl")
        if (original := getattr(vars(module).get(name), "_torchdynamo_orig_callable", None))
    ]
    if not compiled:
        return proceed(num_items_in_batch=count)
    device = trainer.args.device
    same_seed = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with ExitStack() as stack, torch.no_grad(), same_seed, trainer.accelerator.autocast():
        for module, name, original in compiled:
            stack.enter_context(patcher.overriding(module, **{name: original}))
        proceed(inputs=dict(inputs), num_items_in_batch=count)
    torch.clear_autocast_cache()  # It may hold weights that were cast without a gradient.
    return proceed()


def _counted_labels(trainer: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """This batch's part of the labels that Trainer has counted. Older releases count all of `labels`."""
    if not hasattr(trainer, "_loss_shifts_labels"):
        return inputs["labels"]
    return inputs.get("shift_labels", inputs["labels"][..., 1:] if trainer._loss_shifts_labels else inputs["labels"])


def _replaces_the_loss(model: torch.nn.Module) -> bool:
    """Whether the model is peft's CPT, which lets the base model use the count but returns a mean of its own."""
    return getattr(getattr(model, "active_peft_config", None), "peft_type", None) == "CPT"


PATCH = Patch(
    module=__name__,
    symptom="Trainer multiplies a classifier's loss and gradients by the number of ranks and of accumulation steps",
    fixed_in="transformers<4.47",
    landed=("transformers.trainer:WatchedCount",),
    hooks=(Hook("transformers.trainer:Trainer.compute_loss", _compute_loss),),
)
