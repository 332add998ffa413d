"""`quantshard plan`: memory for loading and holding a model, from its config alone."""

ENGINES = ("zero3", "fsdp1", "fsdp2")


class PlanError(Exception):
    """The message is one line for the user."""
