"""Patches for transformers, one module per upstream change. Importing one changes nothing."""
