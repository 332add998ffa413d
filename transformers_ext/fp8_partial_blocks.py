"""transformers dequantizes FP8 with the config's block size, even if a weight ends in a partial block.

Unpatched, it divides the weight evenly among the scales, so 192 rows in blocks of 128 become two blocks of 96.
"""

from typing import Any

import torch

from quantshard.formats.coding import grid_of
from quantshard.patching import Hook, Patch, Proceed


def _dequantize(proceed: Proceed, self: Any, quantized: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Pads `quantized` (`[..., rows, columns]`) to full blocks, dequantizes it, and removes the padding."""
    block, shape = self.hf_quantizer.quantization_config.weight_block_size, quantized.shape[-2:]
    is_fp8_matrix = quantized.is_floating_point() and len(shape) == 2
    if not (block and is_fp8_matrix and scales.shape[-2:] == grid_of(shape, block)):
        return proceed()
    rows, columns = (-length % size for length, size in zip(shape, block, strict=True))
    if not (rows or columns):
        return proceed()
    padded = torch.nn.functional.pad(quantized.to(torch.float32), (0, columns, 0, rows))
    return proceed(quantized=padded)[..., : shape[0], : shape[1]].contiguous()


PATCH = Patch(
    module=__name__,
    symptom="Dequantizing FP8 gives wrong weights, or fails, where a weight ends in a partial block",
    fixed_in="transformers<5.8",  # Those releases raise an error.
    landed=("transformers.integrations.finegrained_fp8:Fp8Dequantize._padding_to_whole_blocks",),
    hooks=(Hook("transformers.integrations.finegrained_fp8:Fp8Dequantize._dequantize_one", _dequantize),),
)
