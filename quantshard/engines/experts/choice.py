"""Chooses between gathering a model's experts and sending tokens to them, at the first forward pass.

Only then is the length of a batch known. The choice is final, because ZeRO-3 replays the first steps' gathers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard import log
from quantshard.engines.experts import rules
from quantshard.engines.experts.shards import ExpertShards, dispatch_tokens, most, slots_of
from quantshard.nn import quantized_weights
from quantshard.nn.moe import llama4

_INPUTS = ("input_ids", "inputs_embeds", "hidden_states")


def choose_at_first_pass(model: nn.Module, shards: ExpertShards) -> None:
    """Prepare the choice for the model's quantized experts, or say why they must be gathered."""
    modules = shards.sharded_experts(model)
    if not modules:
        has_lists = any(llama4.is_expert_list(each) and quantized_weights(each) for each in model.modules())
        return report_gathering("each is a module, which is sharded over all ranks") if has_lists else None
    if any("token_dispatch" in vars(each) for each in modules):  # An earlier engine has had this model.
        return None
    slots = [slot for module in modules for slot in slots_of(module)]
    if reason := shards.obstacle(slots) or rules.obstacle(model, modules, shards.group.size()):
        return report_gathering(reason)

    has_chosen = False

    @torch.compiler.disable
    def choose(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        nonlocal has_chosen
        is_training = module.training and torch.is_grad_enabled()
        # A script that has gathered the model, as trainers do to generate, may be running it on this rank alone.
        if not handles or (not is_training and (has_chosen or any(map(shards.is_gathered, slots)))):
            return
        # Replicas run together only in training. So all of them come here once for that, even one that has chosen.
        groups = [shards.group, *([shards.replicas] if shards.replicas and is_training else [])]
        while handles and (is_training or not shards.replicas):
            handles.pop().remove()
        tokens = most(_tokens_in(args, kwargs), groups, shards.shard(slots[0]).device)
        if not has_chosen:
            has_chosen = True
            choose_way(model, modules, shards, tokens)

    # A script may call any module above the experts. The outermost one decides, before the engine gathers for it.
    handles = [
        each.register_forward_pre_hook(choose, prepend=True, with_kwargs=True) for each in _above(model, set(modules))
    ]
    return None


def report_gathering(reason: str) -> None:
    """Say on rank 0 why a model's experts are gathered."""
    _report(f"experts are gathered for each pass, because {reason}")


def _report(line: str) -> None:
    if dist.get_rank() == 0 and dist.get_world_size() > 1:
        log.logger.info("quantshard: %s.", line)


def traffic_at(model: nn.Module, modules: Sequence[nn.Module], shards: ExpertShards, tokens: int) -> rules.Traffic:
    """What these modules of experts would move in a step, if each rank has this many tokens."""
    ranks = shards.group.size()
    size = ranks * sum(shards.shard(slot).nbytes for module in modules for slot in slots_of(module))
    return rules.traffic(modules, size, tokens * rules.top_k(model), ranks)


def choose_way(model: nn.Module, modules: Sequence[nn.Module], shards: ExpertShards, tokens: int) -> None:
    """Send tokens from now on if that moves fewer bytes, and report the choice. All ranks call this."""
    traffic = traffic_at(model, modules, shards, tokens)
    gathering, dispatch = map(log.format_bytes, traffic)
    reason = f"at {tokens:,} tokens a rank receives {dispatch} of tokens in a step, or {gathering} of experts"
    if not traffic.favours_dispatch:
        return report_gathering(reason)
    for module in modules:
        dispatch_tokens(module, shards)
    shards.stop_gathering([slot for module in modules for slot in slots_of(module)])
    return _report(f"experts stay on their ranks and tokens travel, because {reason}")


def _above(module: nn.Module, targets: set[nn.Module]) -> list[nn.Module]:
    """The targets inside a module, and the modules on the way to them."""
    inside = [each for child in module.children() for each in _above(child, targets)]
    return [module, *inside] if inside or module in targets else []


def _tokens_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """The number of tokens in a call's ids or hidden states. 0 if it has neither."""
    candidates = (*map(kwargs.get, _INPUTS), *args[:1])
    tensor = next((each for each in candidates if isinstance(each, Tensor)), torch.empty(0, dtype=torch.long))
    return tensor.shape[:-1].numel() if tensor.is_floating_point() else tensor.numel()
