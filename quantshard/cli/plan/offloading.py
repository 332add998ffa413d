"""What TRL's `activation_offloading` moves from the GPU to the host."""

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

_SMALLEST_BYTES = 1024


def pinned(size: float) -> int:
    """The host memory that a pinned tensor of this size takes: torch rounds it up to a power of two."""
    return 1 << (int(size) - 1).bit_length()


class Offloader(saved_tensors_hooks):
    """Inside the block, a meta tensor that is saved for backward is freed, and allocated again when it is needed.

    Attributes:
        host_bytes: The host memory that the saved tensors have taken so far.
        keeps: Whether they also stay on the GPU. TRL keeps the last few of a forward pass there.
    """

    def __init__(self) -> None:
        super().__init__(self._save, self._restore)
        self.host_bytes, self.keeps = 0, False
        self._last_restored: Tensor | None = None

    def _save(self, tensor: Tensor) -> object:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.nbytes < _SMALLEST_BYTES:
            return tensor
        self.host_bytes += pinned(tensor.nbytes)
        return tensor.detach() if self.keeps else (tensor.new_empty(0), tensor.shape)

    def _restore(self, saved: object) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        assert isinstance(saved, tuple)
        like, shape = saved
        self._last_restored = restored = like.new_empty(shape)  # TRL frees each only when the next has arrived.
        return restored
