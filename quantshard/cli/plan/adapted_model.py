"""A model on the meta device with peft's adapter, whose quantized layers allocate what the real ones do."""

import copy
import functools
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peft_ext import all_linear_adaptable_only, dropout_beside_experts, fused_lora
from quantshard.architectures import fused_experts, is_kept_in_float32
from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.setup import Job
from quantshard.engines.experts import rules
from quantshard.errors import CommandError, one_line
from quantshard.formats import Packing
from quantshard.lora import experts as expert_lora
from quantshard.nn import PackedLinear, packed_layer
from quantshard.nn.moe.experts import wrap_forward
from quantshard.patching import patcher, requirements


class _WithoutValues(Packing):
    """A packing whose `dequantize` allocates what the real one does, and computes nothing."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        return data.new_empty(self.shape if experts is None else (len(experts), *self.shape[1:]), dtype=dtype)


class AdaptedModel:
    """A meta-device model with a LoRA adapter, and the sizes that its parameters have once it is quantized.

    Attributes:
        itemsize: The bytes of one element in the model's dtype.
        numel: Each parameter's elements as an engine counts them, which for a packed weight are its storage's.
        nbytes: Each parameter's bytes, with its scales.
        packed: The parameters that are quantized.
        stacks: Those of them that are stacks of experts.
        expert_modules: The modules that own the stacks.
        obstacle: Given the number of ranks, returns why those modules cannot be sent tokens, or None.
        top_k: To how many experts a token goes.
        layers: The model's largest `ModuleList`, which is taken for its decoder layers.
        target_modules: peft's argument for this adapter, as a list.
        target_parameters: The stacks of experts that it adapts by name.
    """

    def __init__(self, model: Any, footprint: Footprint, job: Job) -> None:
        settings, dtype = footprint.quantization, getattr(torch, footprint.quantization.dtype)
        self.model, self.itemsize = model.to(dtype).train(), dtype.itemsize
        if getattr(model.config, "pad_token_id", 0) is None:  # A classifier refuses a batch without one.
            model.config.pad_token_id = 0
        widened = [
            each for key, each in model.named_parameters() if is_kept_in_float32(model, key, dtype == torch.float16)
        ]
        self.packed = {model.get_parameter(key): sizes for key, sizes in footprint.by_key.items()}
        self._twins = _imitate_quantized_layers(model, footprint)
        self.stacks = [each for each in self.packed if each.ndim == 3]
        self.expert_modules = rules.expert_modules(model)
        self.obstacle = functools.cache(functools.partial(rules.obstacle, model, self.expert_modules))
        self.top_k = rules.top_k(model) if self.stacks else 0
        self.target_modules, self.target_parameters = _targets(model, job.lora_targets.replace(",", " ").split())
        _add_adapter(model, job, self.target_modules, self.target_parameters)
        self.numel = {each: each.numel() for each in model.to(dtype).parameters()}
        for parameter in widened:  # DeepSeek-V4's attention sinks make all of its scores float32.
            parameter.data = parameter.data.float()
        self.nbytes: dict[Tensor, float] = {each: each.nbytes for each in self.numel}
        storage_itemsize = getattr(torch, settings.storage).itemsize if settings.bits == 4 else 1
        for parameter, (weight, scales) in self.packed.items():
            self.numel[parameter], self.nbytes[parameter] = int(weight) // storage_itemsize, weight + scales
        self.hidden_size = model.get_input_embeddings().weight.shape[-1]
        lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        self.layers = max(lists, key=lambda each: self.bytes_of(each.parameters()), default=nn.ModuleList())

    def without_stacks(self) -> "AdaptedModel":
        """The same model for an engine that never gathers the quantized stacks: they have no size."""
        other, empty = copy.copy(self), dict.fromkeys(self.stacks, 0)
        other.numel, other.nbytes = self.numel | empty, self.nbytes | empty
        return other

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Inside the block, the adapted linear layers run as the patch `fused_lora` has them run."""

        def forward(layer: nn.Module, twin: PackedLinear, input: Tensor) -> Tensor:
            with patcher.overriding(layer, _modules=layer._modules | {"base_layer": twin}):
                return type(layer).forward(layer, input)

        hooks = [hook for hook in fused_lora.PATCH.hooks if not hook.when]  # The others are for other libraries.
        with ExitStack() as stack:
            stack.callback(patcher.uninstall, patcher.install(hooks))
            for layer in self.model.modules():
                if type(layer).__name__ == "Linear" and (twin := self._twins.get(layer._modules.get("base_layer"))):
                    stack.enter_context(patcher.overriding(layer, forward=functools.partial(forward, layer, twin)))
            yield

    def bytes_of(self, parameters: Iterable[nn.Parameter]) -> float:
        return sum(self.nbytes[each] for each in parameters)

    def numel_of(self, parameters: Iterable[nn.Parameter]) -> int:
        return sum(self.numel[each] for each in parameters)


def _add_adapter(model: Any, job: Job, modules: list[str], parameters: list[str]) -> None:
    """Add the job's LoRA in place, with our hooks for packed experts installed in peft for the time."""
    import peft

    targets = "all-linear" if modules == ["all-linear"] else modules
    settings: dict[str, Any] = {"r": job.lora_rank, "target_modules": targets, "lora_dropout": job.lora_dropout}
    settings |= {"target_parameters": parameters} if parameters else {}
    hooks = [
        each for each in expert_lora.HOOKS if each.target.startswith("peft") and requirements.is_installed(each.when)
    ]
    for patch in (all_linear_adaptable_only.PATCH, dropout_beside_experts.PATCH):
        if not requirements.is_installed(patch.fixed_in):
            hooks += patch.hooks
    installed = patcher.install(hooks)
    no_init = patcher.overriding(nn.Linear, reset_parameters=lambda layer: None)  # It is slow even on the meta device.
    try:
        with warnings.catch_warnings(), torch.device("meta"), no_init:
            warnings.simplefilter("ignore")
            peft.get_peft_model(model, peft.LoraConfig(**settings, init_lora_weights=False))
    except (ValueError, TypeError) as error:
        raise CommandError(f"peft refuses this adapter, so name other --lora-targets: {one_line(error)}") from error
    finally:
        patcher.uninstall(installed)


def _keep_input(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
    """A forward hook that keeps a layer's input alive, as bitsandbytes' 8-bit matmul does despite checkpointing."""
    if output.grad_fn is not None:
        output.grad_fn.metadata["input"] = args[0].detach()


def _imitate_quantized_layers(model: Any, footprint: Footprint) -> dict[nn.Module, PackedLinear]:
    """Give each quantized layer the forward pass of a packed one, so that it allocates the same.

    Returns the packed layer that stands for each linear layer which can be fused with its adapter.
    """
    twins = {}
    for key in footprint.by_key:
        path, _, name = key.rpartition(".")
        module, parameter = model.get_submodule(path), model.get_parameter(key)
        packing = _WithoutValues(footprint.quant_format, (), tuple(parameter.shape), None)
        if parameter.ndim == 3:
            module.compute_dtype = parameter.dtype
            if not vars(module).setdefault("packings", {}):
                wrap_forward(module)
            module.packings[name] = packing
        elif isinstance(module, nn.Linear):
            twin = packed_layer(module, packing)
            if footprint.quantization.bits == 8 and not footprint.format_name:
                module.forward = functools.partial(inspect.unwrap(PackedLinear.forward), twin)  # It is never fused.
                module.register_forward_hook(_keep_input)
            else:
                module.forward, twins[module] = twin.__call__, twin
    return twins


def _targets(model: Any, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """peft's `target_modules` and `target_parameters` for the names in --lora-targets.

    A name that matches nothing is refused, where peft is content if any one matches. peft also accepts the names that
    fused experts had when they were linear layers.
    """
    paths = [f".{path}" for path, _ in (*model.named_modules(), *model.named_parameters())]
    old_expert_names = ("gate_proj", "up_proj", "w1", "w2", "w3") if any(fused_experts(model)) else ()
    for name in names:
        if name not in ("all-linear", "attention", *old_expert_names) and not any(
            path.endswith(f".{name}") for path in paths
        ):
            raise CommandError(f"--lora-targets names {name}, which this model does not have")
    stacks = [key for key, parameter in model.named_parameters() if parameter.ndim == 3]
    parameters = [name for name in names if "." in name and any(key.endswith(name) for key in stacks)]
    modules = [name for name in names if name not in parameters]
    if "all-linear" in modules:
        if modules[1:]:
            raise CommandError("in --lora-targets, only stacks of experts can stand beside all-linear")
        return modules, parameters
    if "attention" in modules:
        linear = (path for path, each in model.named_modules() if type(each).__name__ in ("Linear", "Conv1D"))
        wanted = {path for path in linear if _is_in_attention(model, path)}
        modules = [name for name in modules if name != "attention"] + _shortest_names(model, wanted)
    return modules, parameters


def _shortest_names(model: nn.Module, wanted: set[str]) -> list[str]:
    """The shortest ends of these modules' paths that no other module's path has. peft matches a name to an end."""

    def ends(path: str) -> list[str]:
        parts = path.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    taken = {end for path, _ in model.named_modules() if path not in wanted for end in ends(path)}
    return sorted({next((end for end in ends(path) if end not in taken), path) for path in wanted})


def _is_in_attention(model: nn.Module, path: str) -> bool:
    """Goes by the parent's path and by its class, since Nemotron calls every kind of block `mixer`."""
    parent = path.rpartition(".")[0]
    return bool(re.search("attn|attention", f"{parent} {type(model.get_submodule(parent)).__name__}".lower()))
