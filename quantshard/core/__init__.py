"""Shares, the sharded parameter and agreement among ranks. It knows no format, no engine and no library but torch."""
