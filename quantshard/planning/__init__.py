"""`quantshard plan`: memory for loading a model and for a training step, from its config alone."""

from quantshard.errors import CommandError

ENGINES = ("zero3", "fsdp1", "fsdp2")

PlanError = CommandError
