"""`quantshard plan`: memory for loading a model and for a training step, from its config alone."""

ENGINES = ("zero3", "fsdp1", "fsdp2")
DEFAULT_SEQ_LEN = 2048
