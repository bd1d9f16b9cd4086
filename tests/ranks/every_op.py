"""Run on every rank: each op's sample, with its gradients, is either refused or split rightly."""

import numpy as np
from samples import all_samples
from sweep import assert_close, run_once, with_gradients

import graphdrop as gd
from graphdrop import distributed
from graphdrop.distributed.sharding import has_shard
from graphdrop.ir.sizes import symbol

NODES = gd.Executor(jit=False)


def own_part(array, shape, rows):
    """This rank's part of a whole array, if `shape` has a batch axis that holds `rows` rows."""
    for axis, size in enumerate(shape):
        if has_shard(size):
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            run = array.shape[axis] // rows
            part = distributed.shard(array.reshape(*before, rows, run, *after), axis)
            return part.reshape(*before, part.shape[axis] * run, *after)
    return array


def is_split(sample):
    alone = with_gradients(sample, "float64")
    try:
        program = distributed.data_parallel(with_gradients(sample, "float64"), symbol("n"))
    except ValueError as error:
        if "cannot split" not in str(error) and "no batch" not in str(error):
            raise
        return False
    for sizes, feed in zip(sample.sizes, sample.feeds("float64"), strict=True):
        if rows := sizes["n"]:
            own = {x.name: own_part(feed[x.name], x.shape, rows) for x in program.inputs}
            expected, state = run_once(NODES, alone, feed)
            found, own_state = run_once(NODES, program, own)
            for y, actual, whole in zip(program.outputs, found, expected, strict=True):
                assert_close(actual, np.asarray(own_part(whole, y.shape, rows)))
            for name, array in state.items():
                assert_close(own_state[name], array)
    return True


refused, split = [], 0
for sample in all_samples():
    if any("n" in x.shape for x in sample.inputs):
        try:
            if is_split(sample):
                split += 1
            else:
                refused.append(sample.id)
        except Exception as error:
            error.add_note(f"in the sample {sample.id}")
            raise
if distributed.rank() == 0:
    print(f"split {split}, refused {len(refused)}:", *refused)
