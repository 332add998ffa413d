"""The keys of quantization configs that are known. An unknown one is refused, as it could change the numbers.

They are those that transformers, GPTQModel, AutoAWQ, AutoRound, ModelOpt and compressed-tensors write.
"""

from collections.abc import Collection, Mapping
from typing import Any

from quantshard.errors import UnsupportedSetupError

ANY_FORMAT = {
    *("quant_method", "method", "modules_to_not_convert", "ignored_layers", "lm_head"),
    *("dequantize", "run_compressed", "use_optimized_inference"),  # How transformers should load it.
    *("meta", "producer", "provider", "model_name_or_path", "model_file_base_name"),  # Where it came from.
}

GPTQ_AND_AWQ = {
    *("bits", "group_size", "desc_act", "sym", "format", "checkpoint_format", "version", "pack_dtype", "dynamic"),
    # Which layers were quantized, which the tensors show too.
    *("block_name_to_quantize", "modules_in_block_to_quantize", "to_quant_block_names", "quant_block_list"),
    *("supported_types", "module_name_preceding_first_block"),
    # Kernels and activations.
    *("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "activation"),
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"),
    # Calibration.
    *("dataset", "tokenizer", "batch_size", "model_seqlen", "pad_token_id", "cache_block_outputs"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse"),
    *("autoround_version", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp", "gradient_accumulate_steps"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "low_gpu_mem_usage", "scale_dtype"),
    *("enable_alg_ext", "regex_config", "static_kv_dtype", "static_kv_granularity"),
    *("static_attention_dtype", "static_attention_granularity"),
    *("w_bit", "wbits", "q_group_size", "zero_point"),  # Other names for `bits`, `group_size` and `sym`.
}


def unknown_setting(
    settings: Mapping[str, object], keys: Collection[str], values: Mapping[str, Collection[object]] | None = None
) -> str | None:
    """The first setting, as `key=value`, that is set, is not among `keys`, and has none of its `values`."""
    is_set = ((key, value) for key, value in settings.items() if value not in (None, {}, []) and key not in keys)
    return next((f"{key}={value!r}" for key, value in is_set if value not in (values or {}).get(key, ())), None)


def require_known(
    name: str,
    settings: Mapping[str, object],
    keys: Collection[str],
    values: Mapping[str, Collection[object]] | None = None,
) -> None:
    """Refuse an `unknown_setting`. `name` is the format's."""
    if unknown := unknown_setting(settings, keys, values):
        raise UnsupportedSetupError(
            f"This checkpoint's quantization_config has {unknown}, which quantshard does not know for {name}, so its "
            "weights might be decoded wrongly. Use another copy of the model, such as the 16-bit one. If you know "
            "that the setting has no effect on the weights, delete it from config.json."
        )


def bits_and_group_size(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Those of GPTQ or AWQ, under any name that GPTQModel takes, and with its defaults."""
    bits = settings.get("bits", settings.get("w_bit", settings.get("wbits", 4)))
    return bits, settings.get("group_size", settings.get("q_group_size", 128))
