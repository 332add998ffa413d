"""Makes transformers' `from_pretrained` read a quantized checkpoint in shards, ready for an engine to take."""
