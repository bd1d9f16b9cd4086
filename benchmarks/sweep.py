"""Times each op, alone and with its gradient, beside PyTorch at two sizes ten times apart.

Both run on one thread, and a time is the least processor time of several runs, so other work on
the machine does little harm. A *cliff* is over twice PyTorch's time, or over twice its memory: the
inputs, and the most that it holds at once.
"""

import argparse
import itertools
import os
import time

import numpy as np
import torch

import graphdrop as gd
from benchmarks.report import duration
from benchmarks.sweep_cases import CASES, NOT_TIMED
from graphdrop.ir.registry import BUILT_IN

SCALES, CLIFF = (1, 10), 2
_SECONDS, _FEWEST_RUNS, _MOST_ROUNDS = 0.02, 3, 5


def least_seconds(run):
    run()
    times = []
    while sum(times) < _SECONDS or (len(times) < _FEWEST_RUNS and sum(times) < 1):
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return sorted(times)[len(times) // 20]  # The clock now and then misses a short run.


def peak_bytes(run):
    """The most that PyTorch allocates at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def ours(case, arrays, cotangent):
    """What runs the case, and the bytes of its temporaries."""
    with gd.program_guard(gd.Program(seed=0)) as program:
        inputs = [gd.data(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
        y = case.ours(*inputs)
        program.outputs, feed = [y], {x.name: a for x, a in zip(inputs, arrays, strict=True)}
        if cotangent is not None:
            floats = [x for x in inputs if x.dtype.kind == "f"]
            program.outputs = [y, *gd.gradients(y, floats, gd.data("g", y.shape, y.dtype))]
            feed["g"] = cotangent
    compiled = gd.Executor(threads=1).compile(program)
    values = compiled.feeder.arrange(feed)
    _, sizes = compiled.feeder.convert(values)
    return lambda: compiled(*values), compiled.executable.plan.arena(sizes).nbytes


def theirs(case, arrays, cotangent):
    inputs = [torch.as_tensor(x) for x in arrays]
    if cotangent is None:
        return lambda: [case.theirs(*inputs).contiguous()]
    floats, g = (
        [x.requires_grad_() for x in inputs if x.is_floating_point()],
        torch.as_tensor(cotangent),
    )

    def run():
        y = case.theirs(*inputs).contiguous()
        gradients = torch.autograd.grad(y, floats, g, materialize_grads=True)
        return [
            y.detach(),
            *(each.clone() if each is g else each.contiguous() for each in gradients),
        ]

    return run


def measure(case, scale, has_gradient):
    """Our time, PyTorch's, and our memory as a multiple of PyTorch's."""
    arrays, cotangent = case.inputs(np.random.default_rng(0), scale), None
    if has_gradient:
        (y,) = theirs(case, arrays, None)()
        if not y.is_floating_point() or not case.has_gradient:
            return None
        cotangent = np.random.default_rng(1).standard_normal(y.shape, "float32")
    (own, scratch), peer = ours(case, arrays, cotangent), theirs(case, arrays, cotangent)
    results = own()
    for actual, expected in zip(results, peer(), strict=True) if case.is_exact else ():
        expected = expected.numpy().astype("float64").reshape(actual.shape)
        error = np.linalg.norm((actual - expected).ravel()) / (
            np.linalg.norm(expected.ravel()) or 1
        )
        assert error < 1e-3, f"{case.name} differs from PyTorch by {error:.1e}"
    given = sum(x.nbytes for x in arrays) + getattr(cotangent, "nbytes", 0)
    made = sum(y.nbytes for y in results)
    memory = (given + made + scratch) / (given + max(peak_bytes(peer), made))
    rounds = []
    # The machine's speed drifts, so a close call gets more rounds.
    while len(rounds) < _MOST_ROUNDS:
        rounds.append((least_seconds(own), least_seconds(peer)))
        seconds, peer_seconds = np.min(rounds, axis=0)
        if seconds < 0.7 * CLIFF * peer_seconds:
            break
    return seconds, peer_seconds, memory


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="the starts of cases' names; default: all")
    parser.add_argument("--cliffs", action="store_true", help="print only the rows with one")
    options = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Or the profiler logs each start and stop.
    torch.set_num_threads(1)
    print("Each cell has graphdrop's time, and PyTorch's divided by it. Cliffs are bold.\n")
    print("| Op | Forward | x10 | With gradient | x10 | Memory |\n|---|---|---|---|---|---|")
    cliffs = 0
    for case in (c for c in CASES if c.name.startswith(tuple(options.names) or "")):
        found = [measure(case, s, both) for both in (False, True) for s in SCALES]
        memory = max(each[2] for each in found if each)
        cells = [
            _marked(f"{duration(each[0])}, {each[1] / each[0]:.2f}x", each[0] / each[1])
            if each
            else ""
            for each in found
        ]
        row = f"| {case.name} | {' | '.join(cells)} | {_marked(f'{memory:.1f}', memory)} |"
        cliffs += "**" in row
        if "**" in row or not options.cliffs:
            print(row, flush=True)
    timed = {case.name.split()[0] for case in CASES} | NOT_TIMED
    missing = [name for name, op in BUILT_IN.items() if name not in timed and not op.is_internal]
    print(f"\n{cliffs} rows have a cliff. Ops without a case: {', '.join(missing) or 'none'}.")


def _marked(text, excess):
    return f"**{text}**" if excess > CLIFF else text


if __name__ == "__main__":
    main()
