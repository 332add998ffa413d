"""Backport: sub-models of a model that will be quantized do not enter `zero.Init`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from quantshard.patch import Hook, Original, Patch
from quantshard.scope import is_disabled, setting
from transformers_ext._engines import zero3_configured

_skipping = ContextVar("quantshard_skipping_zero_init", default=False)


@contextmanager
def skip_zero_init() -> Iterator[None]:
    """Inside the block, `zero.Init` does nothing. It nests."""
    with setting(_skipping, True):
        yield


@contextmanager
def _build_empty(original: Original, *args: Any, **kwargs: Any) -> Iterator[None]:
    # Under ZeRO-3, from_pretrained builds on the meta device only when it is going to quantize.
    with original(*args, **kwargs):
        if zero3_configured() and not is_disabled():
            with skip_zero_init():
                yield
        else:
            yield


def _zero_init(original: Original, *args: Any, **kwargs: Any) -> None:
    original(*args, **({**kwargs, "enabled": False} if _skipping.get() else kwargs))


PATCH = Patch(
    id="zero3_init_skip",
    library="transformers",
    symptom="Under ZeRO-3, a quantized composite model fails with 'Cannot copy out of meta tensor'",
    links=("huggingface/transformers#34395", "huggingface/transformers#34378"),
    needs=("deepspeed", "accelerate"),
    fixed_in="transformers>=4.47",
    hooks=(
        Hook("transformers.modeling_utils:init_empty_weights", _build_empty),
        Hook("deepspeed.runtime.zero.partition_parameters:Init.__init__", _zero_init, ("enabled",)),
    ),
)
