"""Patches for torch, one module per upstream change. Importing one changes nothing."""
