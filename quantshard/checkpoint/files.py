"""A checkpoint's file, which is opened once and read by several threads at a time."""

import os
import weakref

_open_files: "weakref.WeakSet[File]" = weakref.WeakSet()
_MOST_OPEN = 512
"""Half of a process's usual limit of descriptors. Further files are opened again for each read."""


class File:
    def __init__(self, path: str) -> None:
        self.path, self.size = path, os.path.getsize(path)
        self._descriptor: int | None = None
        if hasattr(os, "preadv") and len(_open_files) < _MOST_OPEN:
            self._descriptor = os.open(path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            _open_files.add(self)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer` with the bytes from `offset` on."""
        while buffer.nbytes:
            if not (count := self._read_some(buffer, offset)):
                raise OSError(f"{self.path} is truncated: it ends before byte {offset + 1}")
            buffer, offset = buffer[count:], offset + count

    def read(self, span: range) -> bytearray:
        self.read_into(memoryview(data := bytearray(len(span))), span.start)
        return data

    def close(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._close()
            _open_files.discard(self)

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if self._descriptor is not None:
            return os.preadv(self._descriptor, [buffer], offset)
        with open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.readinto(buffer)
