"""Prints the seconds taken to build, differentiate and optimize a program of so many ops."""

import sys
import time

import graphdrop as gd
from graphdrop import layers


def seconds(ops):
    start = time.perf_counter()
    with gd.program_guard(gd.Program(seed=0)) as program:
        h = gd.data("x", [None, 8])
        for _ in range(ops // 4):
            h = h + layers.dropout(layers.tanh(layers.fc(h, 8)), 0.1)
        gd.optimizer.SGD(0.1).minimize(layers.mean(h))
    gd.optimize_for_inference(program, [h])
    return time.perf_counter() - start


if __name__ == "__main__":
    print(seconds(int(sys.argv[1])))
