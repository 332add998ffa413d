"""torch's FSDP1 and FSDP2."""
