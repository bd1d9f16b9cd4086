"""Reads a model's weights on several cores, with a checksum of each piece as it arrives."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, BinaryIO

from graphdrop.base.background import meanwhile

_PIECE_BYTES, _BYTES_PER_THREAD, _MOST_THREADS = 1 << 19, 1 << 21, 8


def read_arrays(file: BinaryIO, places: Iterable[tuple[Any, int]], threads: int = 1) -> list[int]:
    """Fill each flat array of bytes from its offset in the file. Gives a CRC-32 for each piece."""
    pieces = [
        (array[start : start + _PIECE_BYTES], offset + start)
        for array, offset in places
        for start in range(0, len(array), _PIECE_BYTES)
    ]
    checksums, waiting = [0] * len(pieces), iter(list(enumerate(pieces)))

    def work() -> None:
        for position, (piece, offset) in waiting:
            done = 0
            while done < len(piece):
                if not (count := os.preadv(file.fileno(), [piece[done:]], offset + done)):
                    raise ValueError("it ends too soon")
                done += count
            checksums[position] = zlib.crc32(piece)

    size = sum(len(piece) for piece, _ in pieces)
    with ExitStack() as stack:
        others = range(1, min(threads, _MOST_THREADS, size // _BYTES_PER_THREAD))
        helpers = [stack.enter_context(meanwhile(work)) for _ in others]
        stack.callback(list, waiting)  # After Ctrl-C, the helpers find nothing left.
        for finish in (work, *helpers):
            finish()
    return checksums
