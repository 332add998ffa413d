"""Keeps vLLM's copy of a quantized model equal to the policy that TRL trains. docs/rl.md says what is sent when."""
