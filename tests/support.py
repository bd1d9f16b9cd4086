"""What several test files share."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import graphdrop as gd
from graphdrop import layers
from graphdrop.devices.cpu.target import Target, host_target

ROOT = Path(__file__).parent.parent
UPSCALE, DOWNGRADE = "upscale_in_train", "downgrade_in_infer"

_X86 = "x86_64-unknown-linux-gnu"
SSE = Target(_X86, "x86-64-v2", "+sse4.2")
AVX2 = Target(_X86, "x86-64-v3", "+avx2,+fma,+f16c")
AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
# Those that this machine can run, beside its own.
OLDER_TARGETS = [
    target
    for target in (SSE, AVX2)
    if host_target().has(*target.features.replace("+", "").split(","))
]


def op_types(program):
    return [op.type for op in program.ops]


def run_python(code, *arguments):
    """What `code` prints in a new process."""
    return _output(["-c", code, *arguments], ROOT)


def run_example(name, *arguments, folder):
    """On one thread, since other tests fill the cores. The results are the same on any number."""
    return _output([ROOT / "examples" / name, *arguments], folder, OMP_NUM_THREADS="1")


def _output(arguments, folder, **variables):
    command, env = [sys.executable, *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=env, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_page_runs(page, capsys):
    """A page's blocks run in order. A `text` block right after one is its output."""
    namespace = {"__name__": "manual"}
    blocks = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text(), re.S)
    for code, shown in blocks:
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out == shown


def onnx_runner(program, path, **options):
    """Export `program`; returns a function from a feed to ONNX Runtime's outputs."""
    import onnx
    import onnxruntime  # It crashes under QEMU, where other tests use this file.

    gd.onnx.save(program, path, **options)
    onnx.checker.check_model(str(path), full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, settings)
    return lambda feed: session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})


def classifier(optimizer=None, implementation=DOWNGRADE, dtype="float32", seed=1):
    """A small MLP with dropout, whose results are named "logits" and "loss"."""
    with gd.program_guard(gd.Program(seed=seed)) as program:
        x, y = gd.data("x", [None, 20], dtype), gd.data("y", [None], "int64")
        h = layers.dropout(x, 0.2, dropout_implementation=implementation)
        h = layers.fc(h, 33, act="relu", name="hidden")
        h = layers.dropout(h, 0.3, dropout_implementation=implementation)
        logits = layers.fc(h, 5, name="logits")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        if optimizer:
            optimizer.minimize(loss)
    return program


def batch(size=16, seed=0):
    x = np.random.default_rng(seed).standard_normal((size, 20)).astype("float32")
    return {"x": x, "y": x[:, :5].argmax(axis=1)}


def assert_same_state(actual, expected):
    """Two snapshots hold the same bits."""
    assert (actual.iteration, actual.epoch) == (expected.iteration, expected.epoch)
    assert actual.arrays.keys() == expected.arrays.keys()
    for name, array in expected.arrays.items():
        np.testing.assert_array_equal(actual.arrays[name], array, err_msg=name, strict=True)


@functools.lru_cache  # Eight elements in a row share a block.
def reference_philox(counter, key):
    """Philox4x32-10 on plain integers, as its authors describe it."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (p_high, p_low), (q_high, q_low) = (
            divmod(0xD2511F53 * c0, 2**32),
            divmod(0xCD9E8D57 * c2, 2**32),
        )
        c0, c1, c2, c3 = q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def reference_draw(index, seed, stream=0, step=0, flags=0):
    """The whole 32-bit draw of one element, straight from the definition in the manual."""

    def piece(tie):
        block, position = index // 8 + tie * 2**63, step + stream * 2**40 + flags
        counter = (block % 2**32, block // 2**32, position % 2**32, position // 2**32)
        word = reference_philox(counter, (seed % 2**32, seed // 2**32))[index % 8 // 2]
        return word >> 16 * (index % 2) & 0xFFFF

    return piece(tie=0) * 2**16 + piece(tie=1)


def reference_mask(shape, p, seed, offset=0, **counter):
    indices = range(offset, offset + int(np.prod(shape)))
    draws = np.array([reference_draw(index, seed, **counter) for index in indices], "int64")
    return (draws >= round(p * 2**32)).reshape(shape)
