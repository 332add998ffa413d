"""`quantshard merge`: merges a LoRA adapter into its base checkpoint, a few rows at a time.

`merge.py` runs these steps. All but the last only build `lazy` tensors, so bad input fails before anything is written.

    adapter_config                    read and validate adapter_config.json
    trained_model                     rebuild the model that was trained, on the meta device
    adapter_tensors, adapter_checks   turn the adapter's tensors into `weight_updates` for that model's parameters
    dequantize, base_tensors          present the base's tensors as that model's 16-bit parameters
    merged_tensors                    apply the updates, and go back to the base's keys
    side_files, tokenizer_ids         choose the tokenizer, the chat template and the generation config
    safetensors_writer, out_folder    compute the tensors block by block, and write them
"""
