"""The work that every library is given: the same inputs, weights and rates.

A library's module has a function per `kind`, which takes a workload and returns `step(i)`. That
does the work on the i-th input, waits for it, and returns the results as a list.
"""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import Cnn, Lstm, Mlp, Transformer

LEARNING_RATE = 1e-3
FIT_BATCH = 32
# For a real model, whose weights a larger rate would soon ruin.
FINETUNING_RATE, SAMPLES = 1e-5, 32
# The environment variables that tell each process where the real models are.
ONNX_FOLDER, PROGRAM_FOLDER = "BENCHMARK_ONNX_FOLDER", "BENCHMARK_PROGRAM_FOLDER"


@dataclass(frozen=True)
class Workload:
    title: str
    kind: str
    target: float
    rate: float = 0.0
    # The shape of the arrays or, for a model, of the batch.
    shape: tuple[int, ...] = ()
    model: Mlp | Transformer | Cnn | Lstm | str | None = None
    dtype: str = "float32"
    # For the kind "dropout": which member of the family, and how its input is laid out.
    variant: str = "plain"
    # Steps rotate among this many inputs, so that none is timed on a fixed pattern.
    inputs: int = 4

    def without_dropout(self):
        """The same at p = 0, where libraries with different masks must give the same results."""
        return replace(self, rate=0.0)

    def as_checked(self):
        """A real model is compared in test mode, so that it need not be exported twice."""
        is_real = self.kind in ("finetuning", "sampling")
        return replace(self, kind="evaluating") if is_real else self.without_dropout()

    def onnx_file(self):
        """The path of a real model, and a feed for it."""
        path = Path(os.environ[ONNX_FOLDER], f"{self.model}.onnx")
        return path, dict(np.load(path.with_suffix(".npz")))

    def program_file(self):
        """Where a real model's program is saved, so that our timed process needs no PyTorch."""
        return Path(os.environ[PROGRAM_FOLDER], f"{self.model}-{self.shape[0]}.safetensors")

    def examples(self):
        """A real model's batches: tokens if the shape has two axes, or else images."""
        rng, is_text = np.random.default_rng(2), len(self.shape) == 2
        draw = (
            partial(rng.integers, 0, 30000)
            if is_text
            else partial(rng.standard_normal, dtype="float32")
        )
        return [(draw(self.shape), rng.integers(0, 10, self.shape[0])) for _ in range(self.inputs)]

    def arrays(self, *shapes):
        """For each input, one random array per shape."""
        rng = np.random.default_rng(0)

        def array(shape):
            if self.variant == "strided":
                return rng.standard_normal((*shape[:-1], 2 * shape[-1]), self.dtype)[..., ::2]
            return rng.standard_normal(shape, "float32").astype(self.dtype, copy=False)

        return [[array(shape) for shape in shapes] for _ in range(self.inputs)]

    def weights(self):
        """Each layer's weight and then its bias, if it has one."""
        rng = np.random.default_rng(1)

        def weight(shape):
            fan_in = math.prod(shape[1:]) if len(shape) == 4 else shape[0]
            return rng.standard_normal(shape) * fan_in**-0.5 + (len(shape) == 1)

        return {
            name: [weight(first).astype(self.dtype), *(np.zeros(s, self.dtype) for s in bias)]
            for name, (first, *bias) in self.model.shapes().items()
        }

    def batches(self):
        rng = np.random.default_rng(2)
        pairs = (self.model.batch(rng, *self.shape, turn) for turn in range(self.inputs))
        return [(x.astype(self.dtype) if x.dtype.kind == "f" else x, y) for x, y in pairs]


def _training(title, target, rate, batch, model, **options):
    return Workload(f"Adam step, {title}", "training", target, rate, (batch,), model, **options)


def _inference(title, target, batch, model):
    return Workload(f"inference, {title}, batch {batch}", "inference", target, 0.5, (batch,), model)


def _dropout(title, target, shape, **options):
    return Workload(f"{title} forward + backward", "dropout", target, 0.3, shape, **options)


SMALL, LARGE = Mlp((64, 128, 128, 10)), Mlp((784, 1024, 1024, 1024, 10))
ODD = Mlp((333, 1000, 333, 7))
# With recurrent dropout, beside `nn.LSTM`, which has none.
LSTMS = [
    ("small", 3, 32, Lstm(50, 8, 64)),
    ("medium", 1.6, 20, Lstm(35, 200, 200)),
    ("large", 1.4, 20, Lstm(70, 400, 650)),
]

HEADLINE = {
    "dropout-small": _dropout("dropout of 2¹⁶,", 10, (1 << 16,)),
    "dropout-large": _dropout("dropout of 2²²,", 10, (1 << 22,)),
    "block": Workload(
        "dropout(gelu(x+b))+r on 4096 x 1024, forward + backward", "block", 4, 0.1, (4096, 1024)
    ),
    "mlp-small": _training("small MLP, batch 32", 4, 0.5, 32, SMALL),
    "mlp-large": _training("large MLP, batch 100", 2, 0.5, 100, LARGE),
    "transformer": _training("transformer, 16 x 128 tokens", 2.5, 0.1, 16, Transformer()),
    "cnn": _training("CNN, batch 64", 2, 0.5, 64, Cnn()),
    **{
        f"lstm-{name}": _training(
            f"two LSTM layers of {model.width}, {batch} x {model.steps}", target, 0.25, batch, model
        )
        for name, target, batch, model in LSTMS
    },
    **{
        f"infer-lstm-{name}": _inference(
            f"two LSTM layers of {model.width}, {model.steps} steps", 1.3, 1, model
        )
        for name, _, _, model in LSTMS
    },
    "monte-carlo": Workload(
        "Monte Carlo, 100 samples of one row, large MLP", "monte_carlo", 2.5, 0.5, (100,), LARGE
    ),
    "infer-small": _inference("small MLP", 1.5, 1, SMALL),
    "infer-large": _inference("large MLP", 1.5, 1, LARGE),
    "infer-batch": _inference("large MLP", 2, 100, LARGE),
}
# Sizes and dtypes that nothing was tuned to. None should be slower than a peer.
_VARYING = Transformer(lengths=tuple(range(30, 130, 3)))
_MEMBERS = (64, 50, 333)
WIDE = {
    **{f"odd-{n}": _training(f"odd MLP, batch {n}", 1, 0.3, n, ODD) for n in (1, 7, 4096)},
    "odd-float64": _training("odd MLP, batch 50, float64", 1, 0.3, 50, ODD, dtype="float64"),
    "lengths": _training("transformer, a new length each step", 1, 0.1, 7, _VARYING, inputs=34),
    **{f"infer-odd-{n}": _inference("odd MLP", 1, n, ODD) for n in (7, 4096)},
    "infer-cnn": _inference("CNN", 1, 50, Cnn()),
    "infer-transformer": _inference("transformer of 77 tokens", 1, 5, Transformer((77,))),
    **{d: _dropout(f"{d} dropout,", 1, _MEMBERS, dtype=d) for d in ("float16", "float64")},
    **{
        variant: _dropout(f"{variant} dropout,", 1, _MEMBERS, variant=variant)
        for variant in ("strided", "spatial", "alpha", "Gaussian", "DL4J")
    },
    "fit": Workload("an epoch of `fit`, odd MLP, 2,000 rows", "fitting", 1, 0.3, (2000,), ODD),
    "save": Workload("`save`, large MLP", "saving", 1, 0, (1,), LARGE),
    "load": Workload("`load`, large MLP", "loading", 1, 0, (1,), LARGE),
}

_FILES = {
    "resnet50": "ResNet-50",
    "mobilenet-v2": "MobileNetV2",
    "efficientnet-b0": "EfficientNet-B0",
    "convnext": "ConvNeXt, widths 40 to 320",
    "unet": "U-Net, 256²",
    "dinov2-small": "DINOv2-small",
    "distilbert": "DistilBERT, 32 tokens",
    "distilgpt2": "distilgpt2, 64 tokens",
    "whisper-encoder": "Whisper-tiny's encoder",
    "minilm": "MiniLM, 128 tokens",
}
IMPORTED = {
    name: Workload(title, "imported", 2 if name == "unet" else 1, model=name, inputs=1)
    for name, title in _FILES.items()
}
FINETUNED = {
    f"train-{name}": Workload(
        f"AdamW step, {title}", "finetuning", 1.35, 0.1, shape, name, inputs=2
    )
    for name, title, shape in [
        ("distilbert", "DistilBERT, 8 x 64 tokens", (8, 64)),
        ("resnet18", "ResNet-18, 16 x 96²", (16, 3, 96, 96)),
        ("mobilenet-v2", "MobileNetV2, 16 x 96²", (16, 3, 96, 96)),
        ("vit", "ViT of width 192, 2 x 1,025 tokens", (2, 3, 256, 256)),
    ]
}
SAMPLED = {
    "sample-distilbert": Workload(
        f"Monte Carlo, {SAMPLES} samples of 32 tokens, DistilBERT",
        "sampling",
        2,
        0.1,
        (1, 32),
        "distilbert",
        inputs=2,
    ),
    "sample-cnn": Workload(
        "Monte Carlo, 100 samples of one image, CNN", "monte_carlo", 2, 0.5, (100,), Cnn()
    ),
}
# Its peer has no dropout, with which it would take quadratic memory.
LONG_ATTENTION = Workload(
    "causal attention with dropout, 4 heads, 8,192 tokens, forward + backward",
    "attention",
    1,
    0.1,
    (1, 8192, 256),
    inputs=1,
)
WORKLOADS = HEADLINE | WIDE | IMPORTED | FINETUNED | SAMPLED | {"attention": LONG_ATTENTION}
