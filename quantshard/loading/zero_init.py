"""Keeps models out of DeepSpeed's `zero.Init`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from quantshard.patching import Hook, Proceed, patcher, scope

_PARTITIONING = "deepspeed.runtime.zero.partition_parameters"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")

_skipping = ContextVar("quantshard_skipping_zero_init", default=False)


@contextmanager
def skip_zero_init() -> Iterator[None]:
    """Inside the block, models are built, and unquantized ones loaded, unsharded: `with zero.Init()` does nothing.

    It nests, suspends a `zero.Init` around it, and needs no `apply_patches()`.
    """
    with ExitStack() as stack:
        with suppress(patcher.TargetMovedError):  # Without DeepSpeed there is nothing to skip.
            stack.callback(patcher.uninstall, patcher.install(_HOOKS))
            if (around := sys.modules[_PARTITIONING].top_level_context) and around.patched:
                around.unpatch_init_and_builtins()
                stack.callback(around.patch_init_and_builtins)
        stack.enter_context(scope.setting(_skipping, True))
        yield


def _enter_or_exit(proceed: Proceed) -> object:
    return None if _skipping.get() else proceed()


def _build(proceed: Proceed) -> object:
    """Hide the ZeRO-3 config. With it, transformers initialises weights on rank 0 only, for a later gather."""
    from transformers.integrations import deepspeed

    with patcher.overriding(deepspeed, _hf_deepspeed_config_weak_ref=None) if _skipping.get() else nullcontext():
        return proceed()


def _load(proceed: Proceed, **options: object) -> object:
    return proceed() if loads_quantized(options) else _build(proceed)  # A quantized load never enters `zero.Init`.


def loads_quantized(kwargs: Mapping[str, Any]) -> bool:
    """Whether `from_pretrained` gives a quantized model, given all its arguments."""
    if any(kwargs.get(key) for key in ("quantization_config", "load_in_4bit", "load_in_8bit")):
        return True
    config = kwargs.get("config") or kwargs.get("pretrained_model_name_or_path")
    if hasattr(config, "to_dict"):
        return getattr(config, "quantization_config", None) is not None
    hub = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    return config is not None and "quantization_config" in kwargs["cls"].config_class.get_config_dict(config, **hub)[0]


_HOOKS = (
    Hook(f"{_PARTITIONING}:Init.__enter__", _enter_or_exit),
    Hook(f"{_PARTITIONING}:Init.__exit__", _enter_or_exit),
    Hook(f"{_MODEL}._from_config", _build),
    Hook(f"{_MODEL}.from_pretrained", _load),
)
