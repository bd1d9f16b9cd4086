"""The one kernel that draws masks. A thread turns one Philox block into a byte of keep bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from graphdrop.base import philox
from graphdrop.compiler.steps import Mask
from graphdrop.devices.cuda.calling import Call, Code, Writer
from graphdrop.ir.sizes import Sizes


def mask_call(step: Mask, sizes: Sizes) -> Call:
    blocks = sizes[step.out.size] // philox.DRAWS_PER_BLOCK
    integers = [step.stream, sizes[step.first_block], blocks, blocks // max(sizes[step.runs], 1)]
    code = _mask_code(has_rate=step.rate is not None, has_runs=step.runs != 1)
    return Call(code, [*step.reads, step.out], integers, blocks)


def _operator(symbol: str) -> Callable[[_Word, _Word | int], _Word]:
    def apply(left: _Word, right: _Word | int) -> _Word:
        name = f"w{next(left.numbers)}"
        operand = f"{right:#x}ULL" if isinstance(right, int) else right.name
        left.code.line(f"const u64 {name} = {left.name} {symbol} {operand};")
        return _Word(left.code, left.numbers, name)

    return apply


@dataclass(frozen=True)
class _Word:
    """An unsigned 64-bit variable. An operator writes the statement that computes its result."""

    code: Writer
    numbers: Iterator[int]
    name: str

    __add__, __sub__, __mul__ = map(_operator, "+-*")
    __and__, __or__, __xor__ = map(_operator, "&|^")
    __lshift__, __rshift__ = map(_operator, ("<<", ">>"))


class _Real(str):
    """A float64 expression."""

    def __mul__(self, number: Any) -> _Real:
        return _Real(f"({self} * {number!r})")

    def __add__(self, number: Any) -> _Real:
        return _Real(f"({self} + {number!r})")


@functools.cache
def _mask_code(has_rate: bool, has_runs: bool) -> Code:
    code, numbers = Writer(), count()

    def word(name: str, value: str) -> _Word:
        code.line(f"const u64 {name} = {value};")
        return _Word(code, numbers, name)

    def piece(block: _Word) -> str:
        """An expression for this lane's 16 bits of `block`."""
        first, second = philox.philox(block, position, key)
        return f"(u32((lane < 4 ? {first.name} : {second.name}) >> lane % 4 * 16) & 0xFFFF)"

    with code.block("EACH_JOB(item, threadIdx.x, blocks, BLOCK)"):
        code.line(f"const i64 run = {'item / per_run' if has_runs else 0};")
        key = word("key", "seed[run]")
        position = word("position", "positions[run] + stream")
        block = word("block", "first_block + item - run * per_run")
        upper = piece(block)
        if has_rate:
            high, low = philox.split_threshold(
                word("threshold", f"u64({philox.threshold(_Real('*rate'))})")
            )
            code.line("u32 keep = 0, tied = 0;")
            code.line(f"EACH_LANE(8) keep |= u32({upper} > u32({high.name})) << lane;")
            code.line(f"EACH_LANE(8) tied |= u32({upper} == u32({high.name})) << lane;")
            with code.block("if (tied)"):
                lower = piece(block | philox.TIE)
                code.line(f"EACH_LANE(8) keep |= tied & u32({lower} >= u32({low.name})) << lane;")
            code.line("out[item] = u8(keep);")
        else:
            lower = piece(block | philox.TIE)
            code.line("Lanes<u32, 4> draws[2];")
            draw = f"({upper} ^ 0x8000) << 16 | {lower}"
            code.line(f"EACH_LANE(8) draws[lane / 4].at[lane % 4] = {draw};")
            code.line("EACH_LANE(2) lanes_at<4>(out + item * 8 + lane * 4) = draws[lane];")
    inputs = ["f64* __restrict__ rate"] * has_rate
    inputs += ["u64* __restrict__ seed", "u64* __restrict__ positions"]
    out = "u8* out" if has_rate else "u32* out"
    integers = ["i64 stream", "i64 first_block", "i64 blocks", "i64 per_run"]
    return code.finish("mask", [*(f"const {pointer}" for pointer in inputs), out, *integers])
