"""The activations of a step, from running one layer of each kind on the meta device."""

import functools
import itertools
import warnings
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantshard.cli.plan import chunked_loss, meta_device, sequence_parallel
from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.experts import EvenExchange
from quantshard.cli.plan.offloading import Offloader
from quantshard.cli.plan.setup import Job
from quantshard.errors import CommandError, one_line
from quantshard.nn import reuse
from quantshard.nn.moe import llama4
from quantshard.patching import patcher

EMBEDDING, HEAD, LOSS = "embedding", "head", "loss"


class Stage(NamedTuple):
    """A forward or backward pass through one `place`: a layer's index, or EMBEDDING, HEAD or LOSS."""

    place: int | str
    is_backward: bool


class Usage(NamedTuple):
    """The bytes of activations that are alive at the start of a stage, and at its peak."""

    stage: Stage
    start: float
    peak: float
    logits: float = 0
    """The part of the peak that the head and the loss have allocated."""
    offloaded: float = 0
    """The host memory that the stage takes for activations."""


def stages(layers: int) -> list[Stage]:
    """The stages of a step through this many layers, in order."""
    places: list[int | str] = [EMBEDDING, *range(layers), HEAD, LOSS]
    return [*(Stage(each, False) for each in places), *(Stage(each, True) for each in reversed(places[1:]))]


def trace(adapted: AdaptedModel, job: Job, sends_tokens: bool, reuses: bool, split_by: str | None) -> list[Usage]:
    """The activations at each stage. Only the first layers are run, and the others copy one of their kind.

    With `reuses`, the weights that are dequantized to recompute a layer are kept for its backward pass.
    `split_by` is the engine, if the job has sequence parallelism.
    """
    kinds = _layer_kinds(adapted)
    # The first and the last layer differ from the others in what they keep and free, so no other is copied from them.
    count = min(len(kinds), 2 + max((kinds.index(kind, 1) for kind in kinds[1:]), default=0))
    try:
        with ExitStack() as stack:
            stack.enter_context(adapted.fusing())
            stack.enter_context(patcher.overriding(reuse, MOST_BYTES=reuse.MOST_BYTES if reuses else 0))
            # Llama 4 sends only the routed rows, which are few beside the zero rows that it has for every expert.
            for module in itertools.filterfalse(
                llama4.takes_all_tokens, adapted.expert_modules if sends_tokens else ()
            ):
                stack.enter_context(patcher.overriding(module, token_dispatch=EvenExchange(module)))
            changes = _run(adapted, count, job, split_by)
    except Exception as error:
        name = type(adapted.model).__name__
        has_router = any(
            "Router" in type(getattr(each, "base_layer", None)).__name__ for each in adapted.model.modules()
        )
        hint = ". The adapter is on its router too; try --lora-targets attention." if has_router else ""
        raise CommandError(f"cannot follow a step of {name} without its weights: {one_line(error)}{hint}") from error
    traced_as = [*range(count - 1), *(kinds.index(kind, 1) for kind in kinds[count:]), count - 1]
    usages, alive, before_head = [], 0.0, 0.0
    for stage in stages(len(kinds)):
        traced = stage._replace(place=traced_as[stage.place]) if isinstance(stage.place, int) else stage
        kept, peak, offloaded = changes.get(traced, (0, 0, 0))
        before_head = alive if stage == Stage(HEAD, False) else before_head
        logits = max(0, alive + peak - before_head) if stage.place in (HEAD, LOSS) else 0
        usages.append(Usage(stage, alive, alive + peak, logits, offloaded))
        alive += kept
    return usages


def _layer_kinds(adapted: AdaptedModel) -> list[Hashable]:
    """A key for each layer, which is equal for layers with the same attention type and parameter shapes."""
    config = adapted.model.config
    types: Sequence[str] = getattr(getattr(config, "text_config", None) or config, "layer_types", None) or ()
    return [
        (*types[index : index + 1], *((name, each.shape) for name, each in layer.named_parameters()))
        for index, layer in enumerate(adapted.layers)
    ]


def _run(adapted: AdaptedModel, count: int, job: Job, split_by: str | None) -> dict[Stage, tuple[int, int, int]]:
    """Run a step through the first `count` layers.

    Returns the bytes that each stage adds: on the GPU at its end and at its peak, and on the host.
    """
    model, layers, changes = adapted.model, adapted.layers, dict[Stage, tuple[int, int, int]]()
    stage, start, offloader = Stage(EMBEDDING, False), 0, Offloader()
    attention: Any = meta_device.fused_attention
    if split_by:
        attention = sequence_parallel.Attention(split_by, job.sequence_parallel)

    def begin(new: Stage, *_: object) -> None:
        nonlocal stage, start
        changes[stage] = meter.alive - start, meter.peak - start, offloader.host_bytes
        offloader.host_bytes, offloader.keeps = 0, new.place == LOSS
        stage, start, meter.peak = new, meter.alive, meter.alive

    def before(index: int, module: nn.Module, args: object) -> None:
        if not stage.is_backward:
            begin(Stage(index, False))

    def after(index: int, module: nn.Module, args: object, output: Any) -> None:
        if not stage.is_backward:
            hidden = next(each for each in pytree.tree_leaves(output) if isinstance(each, Tensor))
            if hidden.requires_grad:
                hidden.register_hook(functools.partial(begin, Stage(index, True)))
            if index == count - 1:
                begin(Stage(HEAD, False))

    def after_head(module: nn.Module, args: object, output: Tensor) -> None:
        output.register_hook(functools.partial(begin, Stage(HEAD, True)))
        begin(Stage(LOSS, False))

    def loss_of(ids: Tensor) -> Tensor:
        if job.loss == "chunked":
            hidden = model.base_model(input_ids=ids, use_cache=False)[0]
            after_head(model, (), hidden)
            return chunked_loss.of(hidden)
        labels = ids[:, 0] if type(model).__name__.endswith("SequenceClassification") else ids
        return model(input_ids=ids, labels=labels, use_cache=False).loss

    first_layers = patcher.overriding(layers, _modules=dict(list(layers._modules.items())[:count]))
    with first_layers, ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(before, index)))
            hooks.enter_context(layer.register_forward_hook(functools.partial(after, index)))
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_hook(after_head))
        for parameter in (each for each in model.parameters() if each.requires_grad):  # `Step` counts gradients.
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None)))
        if job.activation_offloading:
            hooks.enter_context(offloader)
        with warnings.catch_warnings(), meta_device.measuring(job.tokens, attention) as meter:
            warnings.simplefilter("ignore")
            if job.checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            loss = loss_of(torch.empty(job.batch_size, job.own_seq_len, dtype=torch.long, device="meta"))
            begin(Stage(LOSS, True))
            loss.backward()
            begin(Stage(EMBEDDING, True))
    return changes
