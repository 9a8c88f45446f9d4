"""A model's file as both readers see it: on a disk or in a pipe, gzipped or not."""

import logging
import math
import mmap
import os
import stat
import time
from io import BufferedIOBase, BufferedReader

from nopad.tensors.limits import check_fits

_HEAD_BYTES = 8
_BLOCK_BYTES = 1 << 20
_SECONDS_PER_REPORT = 2.0
_BEST_COMPRESSION = 1032  # of gzip
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

_log = logging.getLogger("nopad")


class Source:
    """`head` tells the format, and stays to be read. `stream` is `file`, unpacked."""

    def __init__(self, file: BufferedReader, stream: BufferedIOBase) -> None:
        status = os.fstat(file.fileno())
        self._file, self._stream, self._reported = file, stream, time.monotonic()
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else 0  # a pipe has none
        self._is_plain = stream is file and self._size > 0
        self._is_read_only = not status.st_mode & _WRITABLE
        self.most_bytes = self._size * (1 if stream is file else _BEST_COMPRESSION) or math.inf
        self.head = self._unread = stream.read(_HEAD_BYTES)
        self._bytes_read = 0

    def read(self, size: int) -> bytes:
        block, self._unread = self._unread + self._stream.read(size), b""
        self._bytes_read += len(block)
        if block and time.monotonic() - self._reported >= _SECONDS_PER_REPORT:
            self._report()
        return block

    def rest_of_line(self, most: int) -> bytes:
        return self._stream.readline(most)

    def whole(self) -> mmap.mmap | bytearray:
        """A map would follow any rewriting of the file, so only a read-only one is mapped."""
        if self._is_plain and self._is_read_only:
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        check_fits(self._size)
        data = bytearray()
        while block := self.read(_BLOCK_BYTES):
            check_fits(len(data) + len(block))
            data += block
        return data

    def _report(self) -> None:
        if self._size:
            done = f"{100 * self._file.tell() // self._size}%"
        else:
            done = f"{self._bytes_read >> 20} MB"
        # A warning, since Python shows nothing less by default.
        _log.warning("Loading %s: %s", self._file.name, done)
        self._reported = time.monotonic()
