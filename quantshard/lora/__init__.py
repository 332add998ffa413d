"""peft's adapters on packed linear layers and on quantized experts."""
