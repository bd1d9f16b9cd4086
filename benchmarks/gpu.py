"""Times graphdrop beside PyTorch on a GPU, and prints a Markdown table.

Inputs and results stay on the GPU for both. Run nothing else on it meanwhile. Each row has a
process and empty caches of its own. All compile at once, and then take turns to be timed.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import graphdrop as gd
from benchmarks import on_graphdrop
from benchmarks.measure import fingerprint, seconds_per_step
from benchmarks.report import summary
from benchmarks.workloads import HEADLINE
from graphdrop.base.errors import import_extra

EAGER, COMPILED, REPLAYED, COPY = "PyTorch", "torch.compile", "reduce-overhead", "a plain copy"
PEERS = (EAGER, COMPILED, REPLAYED)
# Seconds from the start by which a row must have compiled, and by which all must be done.
COMPILED_BY, DONE_BY = 270, 450
# A GPU runs behind the host, so the clock waits for it once every so many steps.
STEPS_PER_WAIT = 20

# The CPU's largest dropout would fit in a GPU's cache.
_DROPOUT = replace(
    HEADLINE["dropout-large"],
    title="dropout of 2²⁶, forward + backward",
    shape=(1 << 26,),
    inputs=2,
)
# Each workload, and its target against the fastest of some rivals.
ROWS = {
    "dropout": (_DROPOUT, {(COPY,): 0.9}),
    "block": (HEADLINE["block"], {PEERS: 1}),
    **{name: (HEADLINE[name], {PEERS: 3}) for name in ("mlp-small", "lstm-small")},
    **{name: (HEADLINE[name], {PEERS: 1.2}) for name in ("mlp-large", "transformer", "cnn")},
}


def _on_gpu(inputs):
    cupy = importlib.import_module("cupy")
    return [[cupy.asarray(array) for array in arrays] for arrays in inputs]


def _runner(program, fetch_list, inputs):
    run, feeds = gd.Executor("gpu").compile(program, fetch_list, False), _on_gpu(inputs)
    return lambda i: run(*feeds[i % len(feeds)])


def _torch_stepper(library, work, device):
    import torch

    from benchmarks import on_torch

    if library != EAGER:  # `torch.compile` leaves `nn.LSTM` to eager mode too.
        on_torch.last_of_lstm = torch.compiler.disable(on_torch.last_of_lstm)
    mode = "reduce-overhead" if library == REPLAYED else "default"
    compiling = {"prepare": partial(torch.compile, mode=mode, dynamic=False)}
    with torch.device(device):  # Left on, it would slow every call.
        step = getattr(on_torch, work.kind)(work, **({} if library == EAGER else compiling))
    if library != REPLAYED:
        return step
    return lambda i: torch.compiler.cudagraph_mark_step_begin() or step(i)


def gpu_stepper(library, work, device):
    if library == "graphdrop":
        return getattr(on_graphdrop, work.kind)(work, runner=_runner)
    if library == COPY:
        inputs = _on_gpu(work.arrays(work.shape, work.shape))
        return lambda i: [array.copy() for array in inputs[i % work.inputs]]
    return _torch_stepper(library, work, device)


def check_same_work(work, device):
    def found(library, to_host):
        step = gpu_stepper(library, work.without_dropout(), device)
        return fingerprint(lambda i: map(to_host, step(i)))

    ours = found("graphdrop", lambda array: array.get())
    for peer in PEERS:
        theirs = found(peer, lambda tensor: tensor.cpu().numpy())
        np.testing.assert_allclose(theirs, ours, rtol=1e-3, err_msg=peer)


def compiled_steps(work, targets, device="cuda"):
    """Each library's step, once it is known to do the same work and has compiled."""
    torch = importlib.import_module("torch")
    torch.backends.cudnn.allow_tf32 = False  # Else its convolutions are not in float32.
    torch.backends.cudnn.benchmark = True
    check_same_work(work, device)
    torch.compiler.reset()  # Having seen another rate, it would not specialize to this one.
    libraries = dict.fromkeys(["graphdrop", *PEERS, *(each for group in targets for each in group)])
    steps = {library: gpu_stepper(library, work, device) for library in libraries}
    for step in steps.values():
        for i in range(work.inputs):
            step(i)
    return steps


def seconds(step, wait):
    def burst(number):
        for i in range(STEPS_PER_WAIT):
            step(number * STEPS_PER_WAIT + i)
        wait()

    return seconds_per_step(burst) / STEPS_PER_WAIT


def timed(steps, rounds, wait):
    """For each library, its seconds per step in each round."""
    times = {library: [] for library in steps}
    for _ in range(rounds):
        for library, step in steps.items():
            times[library].append(seconds(step, wait))
    return times


def row(work, targets, times):
    median = {library: statistics.median(found) for library, found in times.items()}
    ratios = [
        f"**{min(map(median.get, group)) / median['graphdrop']:.2f}x** "
        f"({target}x {'the fastest' if group == PEERS else ' or '.join(group)})"
        for group, target in targets.items()
    ]
    ours, *others = (f"{library} {summary(found)}" for library, found in times.items())
    ours = ours.removeprefix("graphdrop ")
    return f"| {work.title} | {ours} | {', '.join(others)} | {', '.join(ratios)} |"


def _serve(name, rounds, folder, parent):
    """A row's process. It says when it has compiled, and waits for its turn."""
    for variable in ("GRAPHDROP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(Path(folder, name, variable))
    steps = compiled_steps(*ROWS[name])
    wait = importlib.import_module("torch").cuda.synchronize
    parent.send(wait())
    parent.recv()
    parent.send(timed(steps, rounds, wait))


def measured(names, rounds, start, serve=_serve):
    """Each row's name with its times, or with why it has none, as soon as that is known."""
    context, rows = multiprocessing.get_context("spawn"), {}

    def answer(name, deadline):
        process, child = rows[name]
        with contextlib.suppress(EOFError, ConnectionError):
            if child.poll(max(start + deadline - time.monotonic(), 0)):
                return child.recv()
            process.kill()
            return f"stopped {deadline} seconds after the start"
        return "failed, with the error above"

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for name in names:
                child, parent = context.Pipe()
                process = context.Process(target=serve, args=(name, rounds, folder, parent))
                process.start(), parent.close()
                rows[name] = process, child
            failures = {name: answer(name, COMPILED_BY) for name in names}
            for name, (process, child) in rows.items():
                if not failures[name]:
                    child.send("go")
                yield name, failures[name] or answer(name, DONE_BY)
                process.join(5), process.kill()
        finally:
            for process, _ in rows.values():
                process.kill()


def described_machine():
    gd.Executor("gpu")
    torch, cupy = import_extra("torch", "bench"), importlib.import_module("cupy")
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU; install a build for CUDA")
    return f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, torch {torch.__version__}"


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to keep each round's seconds per step")
    options = parser.parse_args()
    for name in set(options.names) - set(ROWS):
        parser.error(f"there is no workload named {name!r}")
    try:
        machine = described_machine()
    except (ImportError, RuntimeError) as error:
        sys.exit(f"Nothing was measured: {error}")
    print(f"{machine}\n\n| Workload | graphdrop | Peers | Ratio (target) |\n|---|---|---|---|")
    found, failed = {}, []
    for name, times in measured(list(dict.fromkeys(options.names or ROWS)), options.rounds, start):
        work, targets = ROWS[name]
        found[name] = times
        if isinstance(times, str):
            failed.append(name)
        print(f"| {work.title} | {times} | | |" if name in failed else row(work, targets, times))
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "rows": found}, indent=1))
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
