"""Patches for peft, one module per upstream change. Importing one changes nothing."""
