"""TRL's trainers refuse an adapter that cannot be trained on a quantized model before they read its weights.

The adapter is tried on a copy of the model while that is still on the meta device.
"""

import copy
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantshard.checkpoint.fingerprint import is_float
from quantshard.engines.fsdp import common as fsdp
from quantshard.errors import UnsupportedSetupError
from quantshard.formats import NotCoveredError, format_for, format_owning
from quantshard.loading.from_pretrained import PREPROCESS
from quantshard.loading.load import current_load
from quantshard.loading.stock_or_packed import prefers_packed
from quantshard.lora.linears import setting_that_rewrites_weights
from quantshard.mapping.key_map import key_map_for
from quantshard.patching import Hook, Patch, Proceed
from trl_ext import _model_loads


def _preprocess_model(proceed: Proceed, self: Any, model: nn.Module) -> object:
    request, settings = _model_loads.current_request.get(), vars(self.quantization_config)
    if not (request and request.is_trained and format_for(settings)) or settings.get("dequantize"):
        return proceed()
    packs_layers, config = hasattr(self, "packs_layers"), request.peft_config
    if config is None:
        if (packs_layers or settings["quant_method"] == "bitsandbytes") and not _has_adapter(request.name):
            raise UnsupportedSetupError(
                "A quantized model can only be trained through an adapter. Pass --use_peft, or a peft_config."
            )
        return proceed()
    if packs_layers and (setting := setting_that_rewrites_weights(config)):
        raise UnsupportedSetupError(
            f"{setting} reads or rewrites the base weights, which stay packed. Use LoRA or DoRA with the default "
            "initialisation, or start from the 16-bit model."
        )
    _try_adapter(model, config, _uses_fsdp1(request.args))
    result = proceed()
    if names := getattr(config, "modules_to_save", None):
        _check_modules_to_save(model, names, settings["quant_method"])
    return result


def _has_adapter(name: str) -> bool:
    """Whether transformers will load an adapter from the model's own folder or repository."""
    from transformers.utils import find_adapter_config_file

    return not Path(name).is_file() and find_adapter_config_file(name) is not None


def _uses_fsdp1(args: Any) -> bool:
    """Trainer makes its FSDP plugin only after the load, so its arguments count before the launcher's settings."""
    version = (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version")
    return version == 1 if version else fsdp.is_launched() and fsdp.version_in_use() == "FSDP1"


def _try_adapter(model: nn.Module, config: Any, uses_fsdp1: bool) -> None:
    """Let peft raise its `ValueError` for a LoRA that does not fit the model, which has no values yet."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import ParamWrapper

    if type(config) is not LoraConfig or setting_that_rewrites_weights(config):
        return
    trial, config = copy.deepcopy(model), copy.deepcopy(config)
    config.trainable_token_indices = config.modules_to_save = None  # TRL may still resize the embeddings.
    config.lora_dropout = 0.0
    try:
        with warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")  # The real injection repeats them.
            inject_adapter_in_model(config, trial, low_cpu_mem_usage=True)
    except (RuntimeError, NotImplementedError):  # This variant needs values.
        return
    if uses_fsdp1 and any(isinstance(each, ParamWrapper) for each in trial.modules()):
        raise UnsupportedSetupError(
            "FSDP1 cannot train an adapter on a parameter, such as a stack of experts or a router. Use FSDP2 or "
            "ZeRO-3, or target linear layers only."
        )


def _check_modules_to_save(model: nn.Module, names: Collection[str], method: str) -> None:
    """bitsandbytes has replaced its layers by now. Which ones another format packs shows in the checkpoint."""
    stored = getattr(current_load.get(), "stored", None) or {}
    key_map = key_map_for(model)
    keys = [key for key, parameter in model.named_parameters() if format_owning(parameter)]
    keys += [key_map.target(key).key for key, each in stored.items() if len(each.shape) > 1 and not is_float(each)]
    for key in (key for key in keys for name in names if f"{name}." in key):
        layer = key.rpartition(".")[0]
        if prefers_packed.get() and method in ("fp8", "mxfp4"):
            # The load starts again, and TRL's dequantize=True then counts.
            raise NotCoveredError(f"training {layer}, a quantized layer, as one of modules_to_save")
        raise UnsupportedSetupError(
            f"{layer} is quantized, so it cannot be trained as one of modules_to_save. Give it a LoRA instead."
        )


PATCH = Patch(
    module=__name__,
    symptom="TRL loads all of a quantized model before it finds that the adapter cannot be trained on it",
    needs=(_model_loads.NEEDS, "peft>=0.18", "transformers>=5"),
    proposed_to="trl",
    hooks=(*_model_loads.HOOKS, Hook(PREPROCESS, _preprocess_model)),
)
