"""Train a character-level transformer on Python's built-in help, and let it write some more."""

import argparse
import math
from pydoc_data.topics import topics

import numpy as np

import graphdrop as gd
from graphdrop import layers

CONTEXT, WIDTH, HEADS, BLOCKS, RATE = 64, 64, 4, 2, 0.1
BATCH = 16


def dropout(x):
    return layers.dropout(x, RATE, dropout_implementation="upscale_in_train")


def normalized(x):
    return layers.layer_norm(x, begin_norm_axis=-1)


def build(characters, steps, seed):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        text = gd.data("text", ["batch", "length"], "int64")
        following = gd.data("following", ["batch", "length"], "int64")
        positions = layers.embedding(layers.arange(text.shape[1]), [CONTEXT, WIDTH])
        h = layers.embedding(text, [characters, WIDTH]) + positions
        for _ in range(BLOCKS):
            seen = layers.multi_head_attention(
                normalized(h), num_heads=HEADS, dropout_prob=RATE, causal=True
            )
            h += dropout(seen)
            wide = layers.fc(normalized(h), 4 * WIDTH, num_flatten_dims=2, act="gelu")
            h += dropout(layers.fc(wide, WIDTH, num_flatten_dims=2))
        logits = layers.fc(normalized(h), characters, num_flatten_dims=2)
        layers.softmax(logits[:, -1], name="next")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, following), name="loss")
        rate = gd.schedules.Ramp(gd.schedules.Cosine("iteration", 1e-2, 1e-4, steps), 50)
        gd.optimizer.AdamW(
            rate, beta2=0.99, grad_clip=1.0, apply_decay_param_fun=lambda name: name.endswith(".w")
        ).minimize(loss)
    return program


def windows(ids):
    """Consecutive pieces of the text, and the same pieces one character on."""
    end = (len(ids) - 1) // CONTEXT * CONTEXT
    return ids[:end].reshape(-1, CONTEXT), ids[1 : end + 1].reshape(-1, CONTEXT)


def bigram_bits(training, held_out, characters):
    """A baseline: the cost per character given only the one before, with add-one smoothing."""
    counts = np.ones((characters, characters))
    np.add.at(counts, (training[:-1], training[1:]), 1)
    chances = counts / counts.sum(axis=1, keepdims=True)
    return -np.log2(chances[held_out[:-1], held_out[1:]]).mean()


def continued(executor, program, ids, count, rng):
    predict = executor.compile(gd.optimize_for_inference(program, ["next"]))
    for _ in range(count):
        ((chances,),) = predict([ids[-CONTEXT:]])
        sharpened = chances.astype("float64") ** 1.5
        ids = [*ids, rng.choice(len(chances), p=sharpened / sharpened.sum())]
    return ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--length", type=int, help="use only this many characters of the text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    # Topics quote each other, so each paragraph counts once: none is both trained on and held out.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))[: options.length]
    alphabet, ids = np.unique(list(text), return_inverse=True)
    training, held_out = np.split(ids, [len(ids) * 9 // 10])

    steps = options.epochs * math.ceil(len(training) // CONTEXT / BATCH)
    executor, program = gd.Executor(options.device), build(len(alphabet), steps, options.seed)
    gd.fit(executor, program, windows(training), epochs=options.epochs, batch_size=BATCH)
    bits = gd.evaluate(executor, program, windows(held_out))["loss"] / math.log(2)
    baseline = bigram_bits(training, held_out, len(alphabet))
    print(f"{len(training):,} characters to train on and {len(held_out):,} held out")
    print(f"bits per held-out character: transformer {bits:.2f}, bigram counts {baseline:.2f}\n")
    rng = np.random.default_rng(options.seed)
    print("".join(alphabet[continued(executor, program, list(ids[:20]), 300, rng)]))


if __name__ == "__main__":
    main()
