"""A model on the meta device with peft's adapter, whose quantized layers allocate what the real ones do."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from quantshard.architectures import fused_experts
from quantshard.cli.inputs.empty_model import one_line
from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.job import Job
from quantshard.errors import CommandError
from quantshard.formats import Packing
from quantshard.lora import experts as adapting
from quantshard.nn import PackedLinear
from quantshard.nn.moe.experts import wrap_forward
from quantshard.patching import patcher, requirements


class Size(NamedTuple):
    elements: int
    """As an engine counts them."""
    bytes: float


class _WithoutValues(Packing):
    """Dequantizing allocates what the real decoder does, and computes nothing."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        return data.new_empty(self.shape if experts is None else (len(experts), *self.shape[1:]), dtype=dtype)


class AdaptedModel:
    def __init__(self, model: Any, footprint: Footprint, job: Job) -> None:
        import peft

        dtype = getattr(torch, footprint.quantization.dtype)
        self.model, self.width = model.to(dtype).train(), dtype.itemsize
        if getattr(model.config, "pad_token_id", 0) is None:  # A classifier refuses a batch without one.
            model.config.pad_token_id = 0
        self._packed = dict(_pack(model, footprint))
        _check_names(model, names := job.lora_targets.replace(",", " ").split())
        modules, parameters = _targets(model, names)
        options: dict[str, Any] = {"target_parameters": parameters} if parameters else {}
        options["init_lora_weights"] = False
        no_values = mock.patch.object(nn.Linear, "reset_parameters", lambda layer: None)  # Slow even on this device.
        try:
            with warnings.catch_warnings(), torch.device("meta"), _adapting_stacks(), no_values:
                warnings.simplefilter("ignore")
                settings = {"r": job.lora_rank, "target_modules": modules, "lora_dropout": job.lora_dropout}
                peft.get_peft_model(model, peft.LoraConfig(**settings, **options))
        except (ValueError, TypeError) as error:
            raise CommandError(
                f"peft refuses this adapter, so name other --lora-targets: {one_line(error)}"
            ) from error
        self._sizes = {
            id(each): self._packed.get(each) or Size(each.numel(), each.numel() * self.width)
            for each in model.to(dtype).parameters()
        }
        self.adapter_elements = self.trained_in(model)
        self.adapts_parameters = any(type(each).__name__ == "ParamWrapper" for each in model.modules())
        self.hidden_size = model.get_input_embeddings().weight.shape[-1]
        lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        self.layers = max(lists, key=lambda each: self.bytes_of(each.parameters()), default=nn.ModuleList())

    def size(self, parameter: nn.Parameter) -> Size:
        return self._sizes[id(parameter)]

    def is_packed(self, parameter: nn.Parameter) -> bool:
        return parameter in self._packed

    def bytes_of(self, parameters: Iterable[nn.Parameter]) -> float:
        return sum(self.size(each).bytes for each in parameters)

    @staticmethod
    def trained_in(module: nn.Module) -> int:
        return sum(each.numel() for each in module.parameters() if each.requires_grad)


def _keep_input(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
    """bitsandbytes' 8-bit matmul keeps it on its context, where checkpointing cannot drop it."""
    if output.grad_fn is not None:
        output.grad_fn.metadata["input"] = args[0].detach()


def _pack(model: Any, footprint: Footprint) -> Iterator[tuple[nn.Parameter, Size]]:
    settings = footprint.quantization
    word = getattr(torch, settings.storage).itemsize if settings.bits == 4 else 1
    for key, (packed, scales) in footprint.by_key.items():
        path, _, name = key.rpartition(".")
        module, parameter = model.get_submodule(path), model.get_parameter(key)
        decoded = _WithoutValues(footprint.quant_format, (), tuple(parameter.shape), None)
        if parameter.ndim == 3:
            module.compute_dtype = parameter.dtype
            if not vars(module).setdefault("packings", {}):
                wrap_forward(module)
            module.packings[name] = decoded
        elif isinstance(module, nn.Linear):
            module.forward = PackedLinear(module, decoded).forward
            if settings.bits == 8 and not footprint.format_name:
                module.register_forward_hook(_keep_input)
        yield parameter, Size(int(packed) // word, packed + scales)


@contextmanager
def _adapting_stacks() -> Iterator[None]:
    """peft with our hooks for packed experts, which leave other models alone."""
    versions = requirements.installed_versions()
    hooks = [
        each
        for each in adapting.HOOKS
        if each.target.startswith("peft") and requirements.satisfied(each.when, versions)
    ]
    new = patcher.install(hooks)
    try:
        yield
    finally:
        patcher.uninstall(new)


def _check_names(model: Any, names: Sequence[str]) -> None:
    """peft is content if any name matches. It also takes the names that experts' layers once had."""
    paths = [f".{path}" for path, _ in (*model.named_modules(), *model.named_parameters())]
    known = (
        "all-linear",
        "attention",
        *(("gate_proj", "up_proj", "w1", "w2", "w3") if any(fused_experts(model)) else ()),
    )
    for name in names:
        if name not in known and not any(path.endswith(f".{name}") for path in paths):
            raise CommandError(f"--lora-targets names {name}, which this model does not have")


def _targets(model: Any, names: Sequence[str]) -> tuple[str | list[str], list[str]]:
    """peft's `target_modules` and `target_parameters`."""
    stacks = [key for key, parameter in model.named_parameters() if parameter.ndim == 3]
    parameters = [name for name in names if "." in name and any(key.endswith(name) for key in stacks)]
    modules = [name for name in names if name not in parameters]
    if "all-linear" in modules:
        if modules[1:]:
            raise CommandError("in --lora-targets, only stacks of experts can stand beside all-linear")
        return "all-linear", parameters
    if "attention" in modules:
        linear = (path for path, each in model.named_modules() if type(each).__name__ in ("Linear", "Conv1D"))
        modules += [path for path in linear if re.search("attn|attention", path.rpartition(".")[0].lower())]
    return modules, parameters
