"""See `quantshard.pickled`."""
