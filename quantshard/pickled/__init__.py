"""Modules under the names that release 17bc2bb wrote into pickled models with quantized experts.

`quantshard.__path__` includes this folder, so that `torch.load` finds `quantshard.core.experts` and the others.
"""
