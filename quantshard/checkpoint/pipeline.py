"""A thread pool that overlaps reading, upload to the GPU and quantization."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from quantshard.checkpoint.stored_tensor import StoredTensor


class _Stage:
    """One thread's staging buffers, on the host and on the GPU. They are as large as its largest piece."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.on_gpu)
        self.device = device
        if self.on_gpu:
            torch.cuda.set_device(device)
            self.stream, self.default_stream = torch.cuda.Stream(device), torch.cuda.default_stream(device)
            self.uploaded = torch.empty(size, dtype=torch.uint8, device=device)
            self.consumed = self.default_stream.record_event()

    def run(self, source: StoredTensor, values: range, consume: Callable[[torch.Tensor], None]) -> None:
        size = len(values) * source.dtype.itemsize
        source.read_into(memoryview(self.host.numpy()), values)
        if not self.on_gpu:
            consume(self.host[:size].view(source.dtype).to(self.device))
            return
        torch.cuda.set_stream(self.stream)
        self.stream.wait_event(self.consumed)
        values_on_gpu = self.uploaded[:size].copy_(self.host[:size], non_blocking=True).view(source.dtype)
        self.stream.synchronize()
        # Only the upload has a stream of its own: bitsandbytes' 4-bit kernel runs on the default one.
        torch.cuda.set_stream(self.default_stream)
        consume(values_on_gpu)
        self.consumed.record(self.default_stream)


class Pipeline:
    """Reads pieces of tensors in the background. `submitted` counts them."""

    def __init__(self, device: torch.device) -> None:
        # The CPU kernels make several float32 copies of their input.
        self.piece_bytes, threads = (2**24, 4) if device.type == "cuda" else (2**20, 2)
        self._device = device
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="quantshard")
        self.submitted = 0
        self._pending: deque[Future[None]] = deque()
        self._thread = threading.local()
        self._inference_mode = torch.is_inference_mode_enabled()

    def submit(self, source: StoredTensor, values: range, consume: Callable[[torch.Tensor], None]) -> None:
        """Call `consume` with these flat values of `source`, on the device. It must copy what it keeps."""
        self.submitted += 1
        self._pending.append(self._pool.submit(self._run, source, values, consume))

    def _run(self, source: StoredTensor, values: range, consume: Callable[[torch.Tensor], None]) -> None:
        size = len(values) * source.dtype.itemsize
        with torch.inference_mode(self._inference_mode):
            if not hasattr(self._thread, "stage") or len(self._thread.stage.host) < size:
                self._thread.stage = _Stage(size, self._device)
            self._thread.stage.run(source, values, consume)

    def wait_for(self, submitted: int) -> None:
        """Wait until the first `submitted` pieces are done, and raise the error of one that failed."""
        while self.submitted - len(self._pending) < submitted:
            self._pending.popleft().result()

    def drain(self) -> None:
        self.wait_for(self.submitted)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
