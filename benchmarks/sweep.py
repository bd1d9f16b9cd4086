"""Times each op, alone and with its gradient, beside PyTorch at two sizes ten times apart.

Both run on one thread, and a time is the least processor time of several runs, so other work on
the machine does little harm. A *cliff* is over twice PyTorch's time, or scratch memory of over
twice what the inputs and results take together.
"""

import argparse
import time

import numpy as np
import torch

import graphdrop as gd
from benchmarks.report import duration
from benchmarks.sweep_cases import CASES, NOT_TIMED
from graphdrop.ir.registry import BUILT_IN

SCALES, CLIFF = (1, 10), 2
_SECONDS, _FEWEST_RUNS = 0.02, 3


def least_seconds(run):
    run()
    times = []
    while sum(times) < _SECONDS or (len(times) < _FEWEST_RUNS and sum(times) < 1):
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return min(times)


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
    """Our time, PyTorch's, and our scratch memory as a share of the inputs and results."""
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
    needed = sum(x.nbytes for x in (*arrays, *results)) + getattr(cotangent, "nbytes", 0)
    return least_seconds(own), least_seconds(peer), scratch / needed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="the starts of cases' names; default: all")
    parser.add_argument("--cliffs", action="store_true", help="print only the rows with one")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("Each cell has graphdrop's time, and PyTorch's divided by it. Cliffs are bold.\n")
    print("| Op | Forward | x10 | With gradient | x10 | Scratch |\n|---|---|---|---|---|---|")
    cliffs = 0
    for case in (c for c in CASES if c.name.startswith(tuple(options.names) or "")):
        found = [measure(case, s, both) for both in (False, True) for s in SCALES]
        scratch = max(each[2] for each in found if each)
        cells = [
            _marked(f"{duration(each[0])}, {each[1] / each[0]:.2f}x", each[0] / each[1])
            if each
            else ""
            for each in found
        ]
        row = f"| {case.name} | {' | '.join(cells)} | {_marked(f'{scratch:.1f}', scratch)} |"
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
