"""Whether a step gathers the quantized experts or sends tokens to them, and the bytes that it moves."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.setup import Setup
from quantshard.engines.experts import rules
from quantshard.nn.moe.dispatch import RunExperts


class Way(NamedTuple):
    """How a step reaches the quantized experts."""

    sends_tokens: bool
    obstacle: str | None
    """Why they must be gathered, whatever the traffic."""
    traffic: rules.Traffic


def choose(model: AdaptedModel, setup: Setup) -> Way | None:
    """The engine's choice, or None if the model has no quantized stacks or is not sharded."""
    job, gpus, modules = setup.job, setup.cluster.gpus, model.expert_modules
    if not modules or gpus == 1:
        return None
    obstacle = _obstacle(model, setup) or model.obstacle(gpus)
    sizes = modules, model.bytes_of(model.stacks), job.tokens * model.top_k, gpus
    sends_tokens = not obstacle and rules.traffic(*sizes).favours_dispatch
    return Way(sends_tokens, obstacle, rules.traffic(*sizes, passes=2 + job.checkpointing))


def _obstacle(model: AdaptedModel, setup: Setup) -> str | None:
    zero3, engine = setup.job.zero3.without_auto(model.hidden_size), setup.cluster.engine
    is_small = min(map(model.numel.__getitem__, model.stacks)) <= (zero3.stage3_param_persistence_threshold or 0)
    obstacles = {
        "--gather-experts is given": setup.job.gather_experts,
        rules.FLATTENED: engine == "fsdp1",
        rules.OFFLOADED: engine == "zero3" and zero3.offload_param,
        rules.IN_SUBGROUPS: engine == "zero3" and setup.hpz_size > 1,
        rules.PERSISTENT: engine == "zero3" and is_small,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def copied_bytes(model: AdaptedModel, footprint: Footprint, gpus: int) -> float:
    """The most that a rank copies from other ranks' shards, to have its experts whole."""
    count = min(map(len, model.stacks))
    is_cut_inside_experts = bool(count % gpus or footprint.fused_scales)
    return footprint.fused_scales / gpus + is_cut_inside_experts * model.bytes_of(model.stacks) / count / 2


def received_bytes(model: AdaptedModel, way: Way | None, gpus: int) -> tuple[float, float]:
    """The bytes that a rank receives in a step: of weights and gradients, and of tokens.

    Every weight counts as gathered for both passes, although an engine may keep the last ones.
    """
    gathered = set(model.model.parameters()).difference(model.stacks if way and way.sends_tokens else ())
    size = 2 * model.bytes_of(gathered) + model.bytes_of(each for each in gathered if each.requires_grad)
    return size * (gpus - 1) / gpus, way.traffic.dispatch if way and way.sends_tokens else 0


class EvenExchange:
    """Stands for a module's `Dispatch`, and allocates what that does if each rank gets as many rows as it sends."""

    def __init__(self, module: nn.Module) -> None:
        self.stacks = rules.stacks_of(module)

    def is_needed(self) -> bool:
        return True

    def is_same_on_all_ranks(self, text: str) -> bool:
        return True

    def __call__(self, run: RunExperts, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        order = experts.flatten().argsort()
        received = hidden[order // experts.shape[-1]].clone()
        output = run(received, order[:, None], received.new_ones(len(order), 1))
        returned = output.clone()
        in_order = torch.empty_like(returned).index_put_((order,), returned)
        return (in_order.view(*weights.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)
