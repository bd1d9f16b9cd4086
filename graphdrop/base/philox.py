"""The definition of a mask: Philox4x32-10, and how its counter is laid out.

    key      the 64-bit seed
    words    0-1: block (63 bits) | TIE        2-3: step (40) | stream (22) | MONTE_CARLO | FROZEN

Element i takes the 16-bit piece i % 8 of block i // 8 as the high half of a 32-bit draw, and
the same piece of the block with TIE set as the low half. It is dropped if the draw is below
round(p * 2**32). The low half matters once in 65,536 draws, so it is computed only then.

In a loop's body, each turn has a key of its own, which `turn_key` derives from the one outside.

Saved programs replay their masks from this layout: it must never change.
"""

from __future__ import annotations

from typing import Any

STEP_BITS = 40
STREAM_BITS = 22
MONTE_CARLO = 1 << 62
FROZEN = 1 << 63
TIE = 1 << 63
DRAWS_PER_BLOCK = 8

_WORD = 0xFFFFFFFF


def philox(block: Any, position: Any, key: Any) -> tuple[Any, Any]:
    """The 128 random bits, as two halves, of the counter whose halves are (block, position).

    The arguments are unsigned 64-bit values of any kind that has the operators: NumPy or CuPy
    arrays, or a code generator's. Each word rides in the low half of one, and the high half is
    cleared only where it matters, which a 32 x 32 -> 64 bit multiply does for free.
    """
    c0, c1, c2, c3 = block, block >> 32, position, position >> 32
    k0, k1 = key & _WORD, key >> 32
    for _ in range(10):
        p, q = (c0 & _WORD) * 0xD2511F53, (c2 & _WORD) * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q, (p >> 32) ^ c3 ^ k1, p
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return (c0 & _WORD) | (c1 << 32), (c2 & _WORD) | (c3 << 32)


def turn_key(key: Any, turn: Any) -> Any:
    """The key for row `turn` of a loop, in int64 arithmetic that wraps. Both factors are odd."""
    return key * 0x2545F4914F6CDD1D + (turn + 1) * 0x5851F42D4C957F2D


def threshold(rate: Any) -> Any:
    """The least draw that is kept, once this float64 is rounded down."""
    return rate * 2.0**32 + 0.5


def split_threshold(least: Any) -> tuple[Any, Any]:
    """The high and low half that a draw must reach, for a threshold from 0 to 2**32.

    2**32 itself, which is p = 1, becomes (0xFFFF, 0x10000): a low half that no draw reaches.
    """
    high = (least >> 16) - (least >> 32)
    return high, least - (high << 16)


def signed(word: int) -> int:
    """The int64 with the same bits as an unsigned 64-bit word."""
    return word - (word >> 63 << 64)
