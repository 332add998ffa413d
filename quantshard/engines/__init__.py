"""The sharding engines: ZeRO-3, FSDP1 and FSDP2. Each knows its own library, and formats only as `Format`."""
