"""Patches for accelerate, one module per upstream change. Importing one changes nothing."""
