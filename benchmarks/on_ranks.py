"""One rank of a timed job: on_ranks.py ACTION LIBRARY WORKLOAD. Rank 0 prints the finding.

Each rank has one thread and the workload's whole batch. A job of one rank is plain training.
"""

import json
import statistics
import sys
import tempfile
import time

from mpi4py import MPI

from benchmarks.measure import CHECKED_STEPS, SLICES, TIMED_SECONDS
from benchmarks.workloads import LEARNING_RATE, WORKLOADS

WORLD = MPI.COMM_WORLD


def on_graphdrop(work, folder):
    import graphdrop as gd
    from benchmarks.on_graphdrop import training_program

    program = training_program(work)
    program = gd.distributed.data_parallel(program) if WORLD.size > 1 else program
    train = gd.Executor(threads=1).compile(program, ["loss"])
    return lambda x, labels: train(x, labels)[0]


def on_torch(work, folder):
    import torch

    from benchmarks.on_torch import loss_of, parameters_of

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layers = parameters_of(work).items()
            self.weights = {name: list(map(torch.nn.Parameter, layer)) for name, layer in layers}
            self.every = torch.nn.ParameterList(p for ps in self.weights.values() for p in ps)

        def forward(self, x, labels):
            return loss_of(work, self.weights, x, labels)

    torch.set_num_threads(1)
    model = Model()
    if WORLD.size > 1:
        place = {"rank": WORLD.rank, "world_size": WORLD.size}
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", **place)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def train(x, labels):
        optimizer.zero_grad()
        loss = model(torch.as_tensor(x), torch.as_tensor(labels))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


LIBRARIES = {"graphdrop": on_graphdrop, "PyTorch": on_torch}


def seconds_per_step(step):
    """As `measure.seconds_per_step`, but with a count of steps that all ranks agree on."""

    def timed(count):
        WORLD.Barrier()
        start = time.perf_counter()
        for i in range(count):
            step(i)
        return WORLD.allreduce(time.perf_counter() - start, MPI.MAX) / count

    timed(CHECKED_STEPS)
    per_slice = max(round(TIMED_SECONDS / SLICES / timed(CHECKED_STEPS)), 1)
    return statistics.median(timed(per_slice) for _ in range(SLICES))


def main(action, library, name):
    work = WORKLOADS[name].without_dropout() if action == "check" else WORKLOADS[name]
    with tempfile.TemporaryDirectory() as own:
        train, batches = LIBRARIES[library](work, WORLD.bcast(own)), work.batches()

        def step(i):
            return float(train(*batches[(i + WORLD.rank) % len(batches)]))

        if action == "check":
            finding = [WORLD.allreduce(step(i)) / WORLD.size for i in range(CHECKED_STEPS)]
        else:
            finding = seconds_per_step(step)
        if WORLD.rank == 0:
            print(json.dumps(finding), flush=True)
        if library == "PyTorch" and WORLD.size > 1:
            sys.modules["torch"].distributed.destroy_process_group()
        WORLD.Barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
