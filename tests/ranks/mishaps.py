"""A job in which the last rank does something wrong in step 5: mishaps.py NAME CHECKPOINT."""

import os
import signal
import sys

import graphdrop as gd
from graphdrop import distributed
from ranks.models import built

mishap, path = sys.argv[1:]
rank = distributed.rank()
is_culprit = rank == distributed.world_size() - 1
print(f"process {os.getpid()} ", flush=True)
program, batch = built("noisy" if is_culprit and mishap == "another model" else "extremes")
program = distributed.data_parallel(program)


def batches(epoch):
    for step in range(10):
        feed = batch(6, step)
        if step == 5 and is_culprit:
            match mishap:
                case "exception":
                    raise OSError("the disk is gone")
                case "bad label":
                    feed["y"][-1] = 77
                case "nan":
                    feed["x"][-1] = float("nan")
                case "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "exit":
                    sys.exit(0)
                case "less data":
                    return
                case "another step":
                    program.state.iteration = 100
                case "another epoch":
                    program.state.epoch = 3
        yield feed


gd.fit(gd.Executor(jit=False), program, batches, checkpoint=path, checkpoint_every=2)
