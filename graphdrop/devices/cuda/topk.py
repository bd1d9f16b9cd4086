"""Finds a row's k best entries by a merge sort of positions that keeps only k of each run.

A launch merges pairs of runs, with a thread for each entry. That finds its new rank by a binary
search in the other run, so no thread waits for another and no two write to one place.
"""

from __future__ import annotations

import functools

from graphdrop.compiler.steps import TopK
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cuda import scalars
from graphdrop.devices.cuda.calling import Call, Code, Writer
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import INT64, DType


def topk_calls(step: TopK, sizes: Sizes) -> list[Call]:
    rows, length, k = sizes.of((step.rows, step.length, step.k))
    code, rounds = _merging(step.x.dtype, step.largest), max((length - 1).bit_length(), 1)
    source, spare = (Buffer("temporary", INT64, rows * length) for _ in range(2))
    calls = []
    for width in (1 << i for i in range(rounds)):
        target, pitch = (step.out, k) if 2 * width >= length else (spare, length)
        runs, kept = -(-length // width), min(width, k)
        jobs = rows * runs * kept
        integers = [jobs, length, k, width, runs, kept, pitch]
        calls.append(Call(code, [step.x, source, target], integers, jobs))
        source, spare = spare, source
    return calls


@functools.cache
def _merging(dtype: DType, largest: bool) -> Code:
    """A run stays where its `width` entries were, sorted, and only its first `kept` are valid."""
    code, type = Writer(), scalars.type_name(dtype)

    def beats(a: str, b: str) -> str:
        high, low = (a, b) if largest else (b, a)
        return f"(!({high} <= {low}) && {low} == {low})"  # NaN is above every number.

    with code.block("EACH_JOB(job, threadIdx.x, jobs, BLOCK)"):
        code.line("const i64 rank = job % kept, run = job / kept % runs, row = job / kept / runs;")
        code.line("const i64 own = run * width + rank, other = (run ^ 1) * width;")
        code.line("if (own >= length) continue;")
        code.line("auto at = [&](i64 i) { return width == 1 ? i : source[row * length + i]; };")
        code.line(f"const {type} value = x[row * length + at(own)];")
        code.line("i64 ahead = 0, end = min(kept, length - other);")
        with code.block("while (ahead < end)"):
            code.line("const i64 middle = (ahead + end) / 2;")
            code.line(f"const {type} rival = x[row * length + at(other + middle)];")
            # The earlier run wins ties.
            is_ahead = f"run & 1 ? !{beats('value', 'rival')} : {beats('rival', 'value')}"
            code.line(f"if ({is_ahead}) ahead = middle + 1; else end = middle;")
        place = "row * pitch + run / 2 * 2 * width + rank + ahead"
        code.line(f"if (rank + ahead < k) target[{place}] = at(own);")
    integers = (f"i64 {n}" for n in ("jobs", "length", "k", "width", "runs", "kept", "pitch"))
    return code.finish("topk", [f"const {type}* x", "const i64* source", "i64* target", *integers])
