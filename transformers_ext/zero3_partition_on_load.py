"""Partition each parameter of a bitsandbytes model as it loads, where a float model gets `zero.Init`."""

import functools
import os
from typing import Any

import torch

from quantshard.ledger import is_applied
from quantshard.log import warn_once
from quantshard.patch import Hook, Original, Patch
from quantshard.scope import is_disabled
from quantshard.sharding import packed
from quantshard.sharding.deferred import materialize, release, share_in
from quantshard.sharding.rendezvous import meet
from quantshard.sharding.scales import attach
from quantshard.sharding.share import ShardGroup, as_words
from transformers_ext import (
    _before_engine,
    _empty_parameters,
    _from_pretrained,
    _loader_v4,
    _loader_v5,
    _repeated_init,
)
from transformers_ext._engines import zero3_configured
from transformers_ext._load import Sharder, current_load, is_bitsandbytes, warn_not_sharded


def _join_ranks(original: Original, *args: Any, **kwargs: Any) -> Any:
    """`zero.Init` would do this later, but a rank that fails early needs the others to tell."""
    if zero3_configured() and not is_disabled() and {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys():
        import deepspeed

        if not deepspeed.comm.is_initialized():
            deepspeed.init_distributed()
    return original(*args, **kwargs)


def _choose_sharder(original: Original, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    load = current_load.get()
    if load and load.together and zero3_configured() and torch.distributed.is_initialized():
        if not is_bitsandbytes(quantizer):
            warn_not_sharded(quantizer)
        elif int(_zero_settings().get("mics_shard_size", 0)) > 0:
            warn_once("with MiCS every rank loads the whole model. Use zero_hpz_partition_size for a sharded load.")
        else:
            load.make_sharder = _make_sharder
    return original(quantizer, *args, **kwargs)


def _zero_settings() -> dict[str, Any]:
    from transformers.integrations.deepspeed import deepspeed_config

    return deepspeed_config().get("zero_optimization", {})


def _make_sharder() -> Sharder:
    import deepspeed
    from transformers.integrations.deepspeed import deepspeed_config

    packed.refuse_lossy_zero3(_zero_settings())
    # Given a module, Init also switches to the linear layer that does not keep gathered weights for backward.
    init = deepspeed.zero.Init(module=torch.nn.Module(), config_dict_or_path=deepspeed_config())
    device = init.local_device if init.local_device.type != "cpu" else torch.device("cpu")
    home = device if init.remote_device == init.local_device else torch.device("cpu")
    group = ShardGroup(init.rank, init.dp_world_size, device, home)
    return Sharder("ZeRO-3", group, is_applied("zero3_shard_scales"), functools.partial(_adopt, init))


def _adopt(init: Any, parameters: list[Any]) -> None:
    for parameter in parameters:
        before = set(vars(parameter))
        state, share = packed.quant_state(parameter), share_in(parameter)
        assert share is not None
        parameter._share_name = share.name
        if init.param_swapper is not None or init.zero_param_process_group is not None:
            # NVMe and secondary partitions are DeepSpeed's to lay out, from one whole tensor at a time.
            materialize([parameter, getattr(state, "absmax", None)], "partition a parameter")
            meet("partition a parameter")
            init._zero_init_param(parameter)
        else:
            if state is not None and (scales := share_in(state.absmax)):
                own = as_words(scales.local, parameter.dtype)
                stretched = own.new_empty((), device=scales.group.device).expand(len(own) * scales.group.size)
                _install_partition(init, attach(state, stretched).words, own)
            release(parameter, share.local.new_empty((), device=share.group.device).expand(share.shape))
            _install_partition(init, parameter, share.local)
        parameter._zero_attributes = set(vars(parameter)) - before
    _empty_parameters.watch(init, parameters)


def _start_engine(original: Original, engine: Any, args: Any, model: Any, *others: Any, **kwargs: Any) -> None:
    _empty_parameters.unwatch(model.parameters())
    original(engine, args, model, *others, **kwargs)


def _install_partition(init: Any, parameter: Any, own: torch.Tensor) -> None:
    """`Init` can only cut a partition out of a whole tensor, and we have just the partition."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus

    init._convert_to_deepspeed_param(parameter)
    if parameter.ds_persist:
        own = own.to(parameter.device)
    elif init.pin_memory:
        own = get_accelerator().pin_memory(own)
    own.ds_numel, own.status, own.final_location = len(own), PartitionedParamStatus.AVAILABLE, None
    parameter.ds_tensor, parameter.ds_numel_aligned = own, len(own) * init.dp_world_size
    parameter.data = own.new_empty(0, device=parameter.device)
    parameter.ds_status = type(parameter.ds_status).NOT_AVAILABLE


def _resize_token_embeddings(
    original: Original, model: Any, new_num_tokens: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """transformers gathers only for float models. The result stays whole until the engine partitions it."""
    if any(hasattr(parameter, "_zero_attributes") for parameter in model.parameters()):
        layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        _take_from_zero3([layer for layer in layers if not _before_engine.has_zero3_engine(layer)])
        if new_num_tokens and new_num_tokens < (rows := getattr(model.get_input_embeddings(), "num_embeddings", 0)):
            warn_once(
                f"the embeddings shrink from {rows} to {new_num_tokens} rows. If the script meant only to grow them, "
                "compare with `num_embeddings`: under ZeRO-3, `weight.shape[0]` is 0."
            )
    return original(model, new_num_tokens, *args, **kwargs)


def _take_from_zero3(layers: list[torch.nn.Module]) -> None:
    _before_engine.make_whole((p for layer in layers for p in layer.parameters()), "resize the embeddings")
    # The script's own `GatheredParameters` block will partition the old objects again.
    twins: dict[Any, torch.nn.Parameter] = {}
    for layer in layers:
        for name, old in list(layer.named_parameters(recurse=False)):
            if hasattr(old, "_zero_attributes"):
                setattr(layer, name, twins.setdefault(old, torch.nn.Parameter(old.data, old.requires_grad)))


PATCH = Patch(
    id="zero3_partition_on_load",
    library="transformers",
    symptom="Under ZeRO-3, every rank loads the whole quantized model",
    links=("huggingface/transformers#30663", "deepspeedai/DeepSpeed#5575", "huggingface/transformers#30770"),
    needs=("deepspeed", "bitsandbytes"),
    uses=(
        "deepspeed.runtime.zero.partition_parameters:Init._convert_to_deepspeed_param",
        "deepspeed.runtime.zero.partition_parameters:Init._zero_init_param",
        "deepspeed.runtime.swap_tensor.partitioned_param_swapper:PartitionedParamStatus",
    ),
    landed="transformers.integrations.sharded_loading:Zero3Loader",
    hooks=(
        *_from_pretrained.HOOKS,
        *_loader_v4.HOOKS,
        *_loader_v5.HOOKS,
        *_repeated_init.HOOKS,
        Hook(_from_pretrained.FROM_PRETRAINED, _join_ranks),
        Hook(_from_pretrained.PREPROCESS, _choose_sharder),
        Hook("transformers.modeling_utils:PreTrainedModel.resize_token_embeddings", _resize_token_embeddings),
        Hook("deepspeed.runtime.engine:DeepSpeedEngine.__init__", _start_engine, ("args", "model")),
    ),
)
