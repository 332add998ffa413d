"""Takes transformers' `from_pretrained` from the checkpoint, through a format, to shares for an engine."""
