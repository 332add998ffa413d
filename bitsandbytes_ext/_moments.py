"""Converts a moment of an 8-bit optimizer to float32 and back, without changing a bit of its values.

A moment is stored as one code for each value and one scale for each block. A value is `table[code] * scale`.
"""

import torch
from torch import Tensor

BLOCK = 256


def _blocks(tensor: Tensor) -> Tensor:
    """The values with one block in each row, padded with zeros."""
    return torch.nn.functional.pad(tensor.reshape(-1), (0, -tensor.numel() % BLOCK)).view(-1, BLOCK)


def decode(codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    """The float32 values, in the shape of `codes`."""
    values = _blocks(table[codes.int()]).mul_(scales.view(-1, 1))
    return values.view(-1)[: codes.numel()].view(codes.shape)


def encode(values: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codes and their scales. Blocks that came from `decode` decode to the same values again.

    bitsandbytes' own quantizer would shrink a block whose extreme is negative, as the table ends at 1 but not at -1.
    """
    blocks = _blocks(values.float())
    lowest = blocks.amin(1) / table[0] if table[0] < 0 else blocks.new_zeros(())
    estimate = torch.maximum(blocks.amax(1), lowest)
    codes = torch.bucketize(blocks / estimate.where(estimate > 0, 1)[:, None], (table[1:] + table[:-1]) / 2)
    # The division may have missed the original scale by one float.
    scales = torch.stack([estimate, estimate.nextafter(estimate * 2), estimate.nextafter(estimate * 0)])
    levels = table[codes]
    errors = torch.stack([(levels * scale[:, None] - blocks).abs().amax(1) for scale in scales])
    best = scales.gather(0, errors.argmin(0, keepdim=True))[0]
    return codes.view(-1)[: values.numel()].view(values.shape).to(torch.uint8), best
