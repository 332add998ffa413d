"""peft's adapters on packed linear layers, and on packed experts."""
