"""Release 17bc2bb wrote this name into pickled models with quantized experts. See `quantshard.pickled`."""


class _Stack:
    """Nothing reads it: the module's `expert_states` has the same quant state."""
