"""Each rank reads and quantizes only the blocks that cover its own shard.

A tensor that cannot be sliced is left to transformers, and sharded once it is loaded.
"""

import sys
from typing import Any

from torch import nn

from quantshard.checkpoint import Reader
from quantshard.loading.load import sharded_load
from quantshard.loading.slices import Slices
from quantshard.loading.v5 import CONVERTERS, source_keys
from quantshard.patching import Hook, Patch, Proceed, before

_SWITCH_SECONDS = 0.0002


def _start_readers() -> None:
    """Start the reading threads before the first weight is loaded."""
    load = sharded_load()
    if load and not load.slices and load.files and all(path.endswith(".safetensors") for path in load.files):
        assert load.group and load.quant_format
        load.slices = Slices(Reader(load.group.device), load.placement, load.quant_format, load.stored, load.quantizer)
        load.cleanup.callback(load.slices.reader.pipeline.close)
        # By default a reader waits 5 ms for the interpreter, after each of the many calls that release it.
        load.cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)


def _convert(proceed: Proceed, self: object, layer_name: str, model: nn.Module, loading_info: Any) -> object:
    """Read this rank's slice in the place of transformers' conversion, if that is possible."""
    load = sharded_load()
    if load and load.slices:
        path, _, name = layer_name.rpartition(".")
        module = model.get_submodule(path)
        if (started := load.slices.replace(self, module, name))[0] is not None:
            load.take_slice(module, layer_name, started, source_keys(self))
            loading_info.missing_keys.discard(layer_name)
            return {}
    return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Every rank reads and quantizes the whole checkpoint",
    links=("huggingface/transformers#30770", "huggingface/transformers#30663"),
    needs=("transformers>=5",),
    optional=("bitsandbytes",),
    extends=("zero3_partition_on_load", "fsdp_shard_on_load", "quantize_experts"),
    landed=("transformers.integrations.shard_reader:ShardReader",),
    hooks=(
        before("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _start_readers),
        *(Hook(target, _convert) for target in CONVERTERS),
    ),
)
