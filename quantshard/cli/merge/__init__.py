"""`quantshard merge`: merges a LoRA adapter into its base checkpoint, a few rows at a time.

`merge.py` runs these steps. All but the last only build `lazy` tensors, so bad input fails before anything is written.

    adapter_config                    read and validate adapter_config.json
    trained_model                     rebuild the model that was trained, on the meta device
    adapter_tensors, adapter_checks   turn the adapter's tensors into `weight_updates` for that model's parameters
    base_checks                       compare the base with the adapter's record of it
    base_values, base_tensors         present the base as that model's parameters, with the values of training:
                                      through `dequantize`, or `quantize_on_load`
    merged_tensors                    apply the updates in float32, and go back to the base's keys
    result                            choose each weight's `outputs`: 16 bits, `same_format` or `fp8_format`
    side_files, config_fields         choose the tokenizer and other small files, and edit config.json
    safetensors_writer, out_folder    compute the outputs block by block on a `device`, with `rounding`, and write them
"""
