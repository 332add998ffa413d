"""Keeps the ranks' collectives alike, however often each rank runs a tower.

An engine gathers a module when it is called, and reduces a gradient when it appears. Both depend on a rank's data. So
in a pass in which any rank has media, all ranks gather the towers at the start, and the engine's hooks on them rest.
The towers' gradients are reduced at the end of the backward pass, with zeros from the ranks that have none.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantshard.engines.towers import media
from quantshard.engines.towers.layout import Layout
from quantshard.errors import UnsupportedSetupError
from quantshard.patching import Proceed


class Towers(ABC):
    """A model's towers under one engine."""

    obstacle = ""
    """Why this engine cannot hold the towers gathered, and the way out, if it cannot."""
    device: torch.device

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abstractmethod
    def groups(self) -> list[dist.ProcessGroup]:
        """The groups that communicate in the pass that is about to start."""

    @abstractmethod
    def is_model_gathered(self) -> bool:
        """Whether a forward pass needs no other rank, so that a rank may be running it alone."""


class HeldTowers(Towers):
    """Towers that their engine can hold gathered for a pass."""

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Inside the block the towers are gathered, and calling them communicates nothing."""

    @abstractmethod
    def begin_backward(self, is_held: bool) -> None:
        """Called as a backward pass reaches the outputs of a forward pass, perhaps several times."""

    @abstractmethod
    def abandon_backward(self) -> None:
        """Let go of the towers, if an exception has interrupted a backward pass."""


def install(root: nn.Module, towers: Towers) -> None:
    """Wrap each way into the model: a call of `root` or of a module above the towers, and `generate`.

    peft and trainers call inner modules, and `generate` may run the towers before its first forward pass. The wrappers
    are set on the instances, since torch calls no forward hook after a KeyboardInterrupt.
    """
    path = towers.layout.path
    passes = vars(path[0]).setdefault("_tower_passes", _Passes())
    passes.towers = towers
    for module in (root, *(path[:-1] or path)):
        if not vars(module).get("_starts_tower_passes"):
            vars(module)["_starts_tower_passes"] = True
            for name in ("_call_impl", "generate") if module in path else ("_call_impl",):
                if hasattr(type(module), name):
                    method = getattr(module, name)
                    vars(module)[name] = functools.update_wrapper(functools.partial(passes.run, method), method)


def installed(root: nn.Module) -> Towers | None:
    """The towers that `install` was last given for this model."""
    return next((vars(each)["_tower_passes"].towers for each in root.modules() if "_tower_passes" in vars(each)), None)


def abandon_backward(root: nn.Module) -> None:
    """Let go of a model's towers, if an exception has interrupted a backward pass."""
    if isinstance(towers := installed(root), HeldTowers):
        towers.abandon_backward()


class _Passes:
    """Runs the outermost call into a model as one pass."""

    towers: Towers
    _is_running = False

    @property
    def _holder(self) -> HeldTowers | None:
        return self.towers if isinstance(self.towers, HeldTowers) and not self.towers.obstacle else None

    def run(self, call: Proceed, /, *args: object, **kwargs: object) -> object:
        if self._is_running or _is_recomputing():
            return call(*args, **kwargs)
        stack = ExitStack()
        try:
            is_held = self._start(stack, args, kwargs)
            output = call(*args, **kwargs)
        finally:
            self._end(stack)
        self._watch(output, is_held)
        return output

    @torch.compiler.disable
    def _start(self, stack: ExitStack, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Gather the towers if any rank may need them, and return whether they are held."""
        towers, self._is_running = self.towers, True
        if holder := self._holder:
            holder.abandon_backward()
        if not towers.is_model_gathered():
            census = media.take_census(args, kwargs, towers.groups(), towers.device)
            if census.is_uneven:
                _refuse_what_cannot_work(towers, census)
            if not census.any_media:
                return False
        if holder is None:
            return False
        stack.enter_context(holder.held())
        if torch.is_grad_enabled() and any(each.requires_grad for each in towers.layout.parameters()):
            stack.enter_context(towers.layout.model.get_input_embeddings().register_forward_hook(_require_gradient))
        return True

    @torch.compiler.disable
    def _end(self, stack: ExitStack) -> None:
        self._is_running = False
        stack.close()

    @torch.compiler.disable
    def _watch(self, output: object, is_held: bool) -> None:
        if holder := self._holder:
            for tensor in pytree.tree_leaves(output):
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(lambda gradient: holder.begin_backward(is_held))


@torch.compiler.disable
def _is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


def _require_gradient(module: nn.Module, args: object, embedded: Tensor) -> Tensor:
    """Make the backward pass go through all of the language model, as it does on a rank whose tower is trained."""
    return embedded if embedded.requires_grad else embedded + embedded.new_zeros((), requires_grad=True)


def _refuse_what_cannot_work(towers: Towers, census: media.Census) -> None:
    cause = towers.obstacle
    if name := towers.layout.inside_layers:
        cause = f"the language model's own layers have a part for them, {name}, which only some ranks would run."
    elif census.lacks_ids and not cause:
        cause = "given inputs_embeds alone, only some ranks would call the input embeddings. Pass input_ids."
    if cause:
        raise UnsupportedSetupError(
            f"The ranks' batches differ in whether they have images, video or audio, and the job would hang: {cause} "
            "Batches with the same kinds of input on all ranks do work."
        )
