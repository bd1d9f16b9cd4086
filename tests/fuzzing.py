"""Alters our own samples, and reads them in a child process with a cap on time and memory.

Run as `python tests/fuzzing.py FOLDER ROUNDS SEED`. It prints what went wrong, and then a tally.
"""

import functools
import json
import random
import re
import resource
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import safetensors.numpy
from onnx_support import loaded, model_of
from samples import all_samples
from support import batch, classifier

import graphdrop as gd
from graphdrop import dl4j, layers, schedules, storage
from graphdrop.ir.registry import REGISTRY

SECONDS, BYTES = 5, 3 << 30
NUMBERS = [-(2**63), -9, -1, 0, 1, 2, 3, 70, 10**6, 2**31, 2**63 - 1, 2**64, 10**400]
VALUES = [
    *map(str, NUMBERS),
    *[
        "0.5",
        "-1e400",
        "nan",
        "None",
        "True",
        '""',
        '"é\\u0000"',
        '"\\d"',
        "[]",
        "[[1]]",
        "[-1, 0]",
    ],
    *["[None]", "n", "n - m", "n*n//0", "min(1, 'a')", "Fixed(2)", 'array("f32[1]", [1])'],
    *[
        'array("i32[n]", [])',
        'array("i64[]", [1e30])',
        "size(1)",
        "stored([])",
        "-[]",
        "1if 1 else 2",
    ],
]
JSON_VALUES = [
    *NUMBERS,
    0.5,
    1e400,
    None,
    True,
    "",
    "é",
    [],
    [[0, 1]],
    {},
    {"0": {}},
    {"@class": []},
]
_TOKEN = re.compile(r'"[^"]*"|%?[\w.]+|.|\n')


@functools.cache
def sample_text(sample):
    return str(sample.program())


def untyped(text):
    """Without the types of its results, more of an altered text is still valid."""
    return re.sub(r": \w+\[[^]]*\](?=,| =)", "", text)


def nested_loops():
    with gd.program_guard(program := gd.Program(seed=0)):
        xs, w = gd.data("xs", [None, None, 3]), gd.parameter("w", [0.5, 0.25, 1.0])

        def outer(h, rows):
            last, ys = layers.scan(lambda g, x: (layers.dropout(g * w + x, 0.5), g), h, rows)
            return last, layers.reduce_sum(ys, 0)

        gd.gradients(layers.scan(outer, w, xs)[1], w)
    return program


def opaque_ops(folder):
    model = model_of(
        """(float[n,4] x, bool c) => (float[?,?] y) {
            i = NonZero(x)  f = Cast<to=1>(i)  s = SplitToSequence(f)
            j = ConcatFromSequence<axis=1>(s)
            y = If(c) <then_branch = t () => (float[?,?] p) { p = Dropout(j) },
                       else_branch = e () => (float[?,?] q) { q = RandomNormalLike(x) }> }"""
    )
    return loaded(model, folder)


def altered_lines(text, rng):
    """Moves, repeats or removes a line, which can put it on the other side of a brace."""
    lines = text.splitlines()
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randrange(len(lines)), line)
    return "\n".join(lines)


def altered_text(text, rng):
    tokens = _TOKEN.findall(text)
    at = rng.randrange(len(tokens))
    match rng.randrange(6):
        case 0:
            tokens[at] = rng.choice(["", *tokens, chr(rng.randrange(0x3000))])
        case 1:
            tokens[at] *= rng.choice([2, 5000])
        case 2 if ops := [i for i, token in enumerate(tokens) if token in REGISTRY]:
            tokens[rng.choice(ops)] = rng.choice(sorted(REGISTRY))
        case 3 if calls := list(re.finditer(r"= (\w+)\((%[^=\n]*)\)", text)):
            call = rng.choice(calls)
            name = rng.choice(["name", *REGISTRY[call[1]].defaults])
            return f"{text[: call.end(2)]}, {name}={rng.choice(VALUES)}{text[call.end(2) :]}"
        case _:
            places = [i for i, token in enumerate(tokens) if re.match(r'[\d"TFnm]', token)]
            tokens[rng.choice(places)] = rng.choice(VALUES)
    return "".join(tokens)


def altered_json(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(JSON_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = altered_json(value[key], rng)
    return value


def altered_bytes(contents, rng):
    at = rng.randrange(len(contents))
    return contents[:at] + rng.choice(
        [b"", bytes([contents[at] ^ 1 << at % 8]) + contents[at + 1 :]]
    )


def altered_file(contents, rng):
    """Plain damage, a header that lies, or other metadata under a checksum that fits it."""
    end = 8 + int.from_bytes(contents[:8], "little")
    header, tensors = json.loads(contents[8:end]), safetensors.numpy.load(contents)
    metadata = header["__metadata__"]
    match rng.randrange(4):
        case 0:
            return altered_bytes(contents, rng)
        case 1:
            text = json.dumps(altered_json(header, rng))
            text = text.replace("F32", rng.choice(["F32", "F32", "I32", "U32", "BF16"]), 1)
            return len(text).to_bytes(8, "little") + text.encode() + contents[end:]
        case 2:
            metadata["program"] = altered_text(metadata["program"], rng)
        case _:
            key = rng.choice(["counters", "metadata"])
            metadata[key] = json.dumps(altered_json(json.loads(metadata[key]), rng))
    del metadata["sha256"]
    checksum = storage._checksum(metadata, tensors)
    return safetensors.numpy.save(tensors, metadata | {"sha256": checksum})


def read_text(text):
    """What parses must also print, and survive the passes and their constant folding."""
    program = gd.parse(text)
    gd.verify(program)
    assert str(gd.parse(str(program))) == str(program)
    try:
        return gd.optimize_for_inference(program)
    except ValueError as error:
        raise gd.FormatError from error


def export_text(text, path):
    """Only an export looks inside an opaque op's node."""
    program = read_text(text)
    try:
        gd.onnx.save(program, path)
    except ValueError as error:
        raise gd.FormatError from error


def read_file(contents, path):
    path.unlink(), path.write_bytes(contents)
    gd.verify(gd.load(path))


def read_json(text):
    dropout = dl4j.IDropout.from_json(text)
    assert dl4j.IDropout.from_json(dropout.to_json()) == dropout


def cases(folder, rounds, rng):
    samples, program = all_samples(), classifier(gd.optimizer.Adam())
    program.metadata["author"] = "nobody"
    gd.Executor(jit=False).run(program, batch())
    gd.save(program, path := folder / "model")
    saved = path.read_bytes()
    ramp = schedules.Ramp(schedules.Map("epoch", {0: 0.5, 3: 0.2}), 5)
    settings = [0.5, ramp, schedules.Cycle("iteration", 0.5, 100)]
    kinds = [dl4j.Dropout, dl4j.AlphaDropout, dl4j.GaussianNoise]
    objects = [json.loads(kind(setting).to_json()) for kind in kinds for setting in settings]
    nested = [untyped(str(each)) for each in (nested_loops(), opaque_ops(folder))]
    export = functools.partial(export_text, path=folder / "model.onnx")
    for _ in range(rounds):
        for _ in range(4):
            yield "parse", read_text, altered_text(untyped(sample_text(rng.choice(samples))), rng)
        for text in nested:
            yield "export", export, rng.choice([altered_text] * 3 + [altered_lines])(text, rng)
        yield "load", functools.partial(read_file, path=path), altered_file(saved, rng)
        original = rng.choice(objects)
        yield "from_json", read_json, json.dumps(altered_json(original, rng))
        yield "from_json", read_json, altered_bytes(json.dumps(original).encode(), rng)


def time_out(*_):
    raise TimeoutError


def main(folder, rounds, seed):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + BYTES,) * 2)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGVTALRM, time_out)
    tally = Counter()
    for kind, read, data in cases(Path(folder), int(rounds), random.Random(int(seed))):
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        try:
            read(data)
            tally[f"{kind} read"] += 1
        except gd.FormatError:
            tally[f"{kind} refused"] += 1
        except Exception as error:
            print(f"{kind}: {error!r:.200} on {data!r:.400}", flush=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
