"""See `quantshard.pickled`."""

from quantshard.lora.experts import _new_wrapper  # noqa: F401
