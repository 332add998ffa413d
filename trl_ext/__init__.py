"""Patches for TRL, one module per upstream change. Importing one changes nothing."""
