"""Patches for LLaMA-Factory, one module per upstream change. Importing one changes nothing."""
