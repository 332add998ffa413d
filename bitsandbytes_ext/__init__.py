"""Patches for bitsandbytes, one module per upstream change. Importing one changes nothing."""
