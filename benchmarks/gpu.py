"""Times graphdrop beside PyTorch on a GPU, and prints a Markdown table.

Inputs and results stay on the GPU for both. Run nothing else on it meanwhile.
"""

import argparse
import importlib
import statistics
from dataclasses import replace
from importlib.metadata import version

import numpy as np
from tqdm import tqdm

import graphdrop as gd
from benchmarks import on_graphdrop
from benchmarks.measure import fingerprint, seconds_per_step, stepper
from benchmarks.report import summary
from benchmarks.workloads import HEADLINE
from graphdrop.base.errors import import_extra

EAGER, COMPILED, COPY = "PyTorch", "torch.compile", "a plain copy"
PEERS = (EAGER, COMPILED)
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
    "block": (HEADLINE["block"], {(EAGER,): 2, (COMPILED,): 1}),
    "mlp-small": (HEADLINE["mlp-small"], {PEERS: 3}),
    **{name: (HEADLINE[name], {PEERS: 1.2}) for name in ("mlp-large", "transformer", "cnn")},
}


def _on_gpu(inputs):
    cupy = importlib.import_module("cupy")
    return [[cupy.asarray(array) for array in arrays] for arrays in inputs]


def _runner(program, fetch_list, inputs):
    run, feeds = gd.Executor("gpu").compile(program, fetch_list, False), _on_gpu(inputs)
    return lambda i: run(*feeds[i % len(feeds)])


def gpu_stepper(library, work):
    if library == "graphdrop":
        return getattr(on_graphdrop, work.kind)(work, runner=_runner)
    if library == COPY:
        inputs = _on_gpu(work.arrays(work.shape, work.shape))
        return lambda i: [array.copy() for array in inputs[i % work.inputs]]
    return stepper(library, work)


def check_same_work(work, peers):
    def found(library, to_host):
        step = gpu_stepper(library, work.without_dropout())
        return fingerprint(lambda i: map(to_host, step(i)))

    ours = found("graphdrop", lambda array: array.get())
    for peer in peers:
        theirs = found(peer, lambda tensor: tensor.cpu().numpy())
        np.testing.assert_allclose(theirs, ours, rtol=1e-3, err_msg=peer)


def seconds(step, wait):
    def burst(number):
        for i in range(STEPS_PER_WAIT):
            step(number * STEPS_PER_WAIT + i)
        wait()

    return seconds_per_step(burst) / STEPS_PER_WAIT


def row(work, targets, rounds, wait, peers=PEERS):
    check_same_work(work, peers)
    rivals = dict.fromkeys([*peers, *(rival for group in targets for rival in group)])
    steps = {library: gpu_stepper(library, work) for library in ["graphdrop", *rivals]}
    times = {library: [] for library in steps}
    for _ in range(rounds):
        for library, step in steps.items():
            times[library].append(seconds(step, wait))
    median = {library: statistics.median(found) for library, found in times.items()}
    ratios = [
        f"**{min(map(median.get, group)) / median['graphdrop']:.2f}x** "
        f"({target}x {' or '.join(group)})"
        for group, target in targets.items()
    ]
    others = ", ".join(f"{rival} {summary(times[rival])}" for rival in rivals)
    return f"| {work.title} | {summary(times['graphdrop'])} | {others} | {', '.join(ratios)} |"


def torch_on_gpu():
    torch = import_extra("torch", "bench")
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU; install a build for CUDA")
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False  # Else its convolutions are not in float32.
    return torch


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in set(options.names) - set(ROWS):
        parser.error(f"there is no workload named {name!r}")
    try:
        gd.Executor("gpu")
        torch = torch_on_gpu()
    except (ImportError, RuntimeError) as error:
        print(f"Skipped: {error}")
        return
    cupy = importlib.import_module("cupy")
    print(f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, torch {version('torch')}\n")
    print("| Workload | graphdrop | Peers | Ratio (target) |\n|---|---|---|---|")
    for name in tqdm(options.names or ROWS, leave=False, disable=None):
        tqdm.write(row(*ROWS[name], options.rounds, torch.cuda.synchronize))


if __name__ == "__main__":
    main()
