"""Giving back the pages of memory-mapped data that has been read."""

import bisect
import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

RELEASE_BYTES = 16 << 20  # What a reader may map before it releases.


def release(tables: Iterable[pa.Table]) -> None:
    """Unmap the pages of these tables' files. The system maps each again when it is next read.

    They cost no real memory, but count as resident, so `--memory` and job schedulers would see a data set's whole size.
    """
    if sys.platform != "linux":
        return
    buffers = [chunk.buffers() for table in tables if table.num_columns for chunk in table.column(0).chunks]
    addresses = sorted(buffer.address for some in buffers for buffer in some if buffer is not None and buffer.size)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        # Only a read-only mapping of a file can be dropped without loss.
        if line.endswith(b".arrow") and (fields := line.split())[1].startswith(b"r-"):
            start, end = (int(bound, 16) for bound in fields[0].split(b"-"))
            if bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end):
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
