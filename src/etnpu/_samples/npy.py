"""An array in NumPy's format that is read a few rows at a time, from a file or from a member of an archive."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


class StoredArray:
    def __init__(self, open_stream: Callable[[], IO[bytes]], size: int, offset: int = 0) -> None:
        """`size` is the stream's, in bytes. Raises ValueError if it holds no whole array of plain values."""
        self._open, self._offset = open_stream, offset
        self._stream: IO[bytes] | None = None
        with open_stream() as stream:
            stream.seek(offset)
            read_header = _HEADER_READERS.get(npy.read_magic(stream), npy.read_array_header_2_0)
            self.shape, self._is_by_column, self.dtype = read_header(stream)
            self._start = stream.tell()
        if self.dtype.hasobject:
            raise ValueError("an array of objects needs allow_pickle")
        self.end = self._start + math.prod(self.shape) * self.dtype.itemsize
        if size < self.end:
            raise ValueError("the end of an array is missing")
        self._whole: np.ndarray | None = None

    def __getitem__(self, rows: Any) -> np.ndarray:
        """`rows` is a slice of the first axis, or `...` for all."""
        if rows is ... or self._is_by_column:
            whole = self._whole
            if whole is None:
                with self._open() as stream:
                    stream.seek(self._offset)
                    whole = npy.read_array(stream, allow_pickle=False)
            self._whole = whole if self._is_by_column else None  # Its rows lie all over the file.
            return whole[rows]
        first, end, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self._stream is None:  # It stays open for the next rows, since a compressed one is slow to seek in.
            self._stream = self._open()
            self._close = weakref.finalize(self, self._stream.close)
        self._stream.seek(self._start + first * row_bytes)
        data = bytearray(self._stream.read((end - first) * row_bytes))
        if end == self.shape[0]:
            self._close()
            self._stream = None
        return np.frombuffer(data, self.dtype).reshape(end - first, *self.shape[1:])
