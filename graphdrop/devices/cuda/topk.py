"""Finds a row's k best entries by a merge sort of positions that keeps only k of each run.

A launch merges WAYS runs into one, with a thread for each entry. That finds its new rank by a
binary search in each other run, so no thread waits for another and no two write to one place.
"""

from __future__ import annotations

import functools

from graphdrop.compiler.steps import TopK
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cuda import scalars
from graphdrop.devices.cuda.calling import Call, Code, Writer
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import INT64, DType

WAYS = 8


def topk_calls(step: TopK, sizes: Sizes) -> list[Call]:
    rows, length, k = sizes.of((step.rows, step.length, step.k))
    code, widths = _merge_code(step.x.dtype, step.largest), [1]
    while WAYS * widths[-1] < length:
        widths.append(WAYS * widths[-1])
    source, spare = (Buffer("temporary", INT64, rows * length) for _ in range(2))
    calls = []
    for width in widths:
        target, pitch = (step.out, k) if width == widths[-1] else (spare, length)
        runs, kept = -(-length // width), min(width, k)
        jobs = rows * runs * kept
        integers = [jobs, length, k, width, runs, kept, pitch]
        calls.append(Call(code, [step.x, source, target], integers, jobs))
        source, spare = spare, source
    return calls


@functools.cache
def _merge_code(dtype: DType, largest: bool) -> Code:
    """A run stays where its `width` entries were, sorted, and only its first `kept` are valid."""
    code, type = Writer(), scalars.type_name(dtype)

    def beats(a: str, b: str) -> str:
        high, low = (a, b) if largest else (b, a)
        return f"(!({high} <= {low}) && {low} == {low})"  # NaN is above every number.

    with code.block("EACH_JOB(job, threadIdx.x, jobs, BLOCK)"):
        code.line("const i64 rank = job % kept, run = job / kept % runs, row = job / kept / runs;")
        code.line(f"const i64 own = run * width + rank, first = run / {WAYS} * {WAYS} * width;")
        code.line("if (own >= length) continue;")
        code.line("auto at = [&](i64 i) { return width == 1 ? i : source[row * length + i]; };")
        code.line(f"const {type} value = x[row * length + at(own)];")
        code.line("i64 place = rank;")
        others = f"other < min(first + {WAYS} * width, length) && place < k; other += width"
        with code.block(f"for (i64 other = first; {others})"):
            code.line("i64 ahead = 0, end = other == run * width ? 0 : min(kept, length - other);")
            with code.block("while (ahead < end)"):
                code.line("const i64 middle = (ahead + end) / 2;")
                code.line(f"const {type} rival = x[row * length + at(other + middle)];")
                # The earlier run wins ties.
                is_ahead = f"other < own ? !{beats('value', 'rival')} : {beats('rival', 'value')}"
                code.line(f"if ({is_ahead}) ahead = middle + 1; else end = middle;")
            code.line("place += ahead;")
        code.line("if (place < k) target[row * pitch + first + place] = at(own);")
    integers = (f"i64 {n}" for n in ("jobs", "length", "k", "width", "runs", "kept", "pitch"))
    return code.finish("topk", [f"const {type}* x", "const i64* source", "i64* target", *integers])
