"""Patches for DeepSpeed, one module per upstream change. Importing one changes nothing."""
