"""See `quantshard.pickled`."""

from quantshard.nn.moe.experts import forward  # noqa: F401
