"""ZeRO-3, FSDP1 and FSDP2. An engine knows its library, and of a format only the `Format` protocol."""
