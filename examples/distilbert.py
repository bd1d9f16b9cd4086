"""Sample a pretrained sentiment model, fine-tune it, and return it to transformers and to ONNX.

It needs `pip install ".[torch,onnx]" transformers`, and downloads the model, which is 270 MB.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import graphdrop as gd
from graphdrop import layers

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A warm, funny and beautifully acted film.",
    "Two hours that I will never get back.",
    "The acting is fine, the plot is not.",
    "It runs for ninety minutes.",
]
# Made-up lab reports, where a "negative" is good news. The model knows only film reviews.
REPORTS = {
    "The {} came back negative.": 1,
    "Her {} found nothing.": 1,
    "The {} came back positive.": 0,
    "Her {} found a growth.": 0,
}
TRAINING_SUBJECTS = ["biopsy", "scan", "blood test", "swab", "screening", "ultrasound"]
TEST_SUBJECTS = ["mammogram", "x-ray", "tissue sample"]


def encoded(tokenizer, sentences):
    return dict(
        tokenizer(sentences, padding=True, return_token_type_ids=False, return_tensors="np")
    )


def reports(tokenizer, subjects):
    pairs = list(product(REPORTS, subjects))
    sentences = [report.format(subject) for report, subject in pairs]
    return encoded(tokenizer, sentences), np.array([REPORTS[report] for report, _ in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the models go")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    module = AutoModelForSequenceClassification.from_pretrained(options.model)
    executor, feed = gd.Executor(options.device), encoded(tokenizer, SENTENCES)

    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = gd.torch.load(module, (), feed, dynamic_shapes=dict.fromkeys(feed, axes))
    program.seed, logits = 0, program.var("logits")
    print(f"Loaded with {gd.testing.op_counts(program)['dropout']} dropouts.\n")

    with gd.program_guard(program):
        chance = layers.softmax(logits)[:, 1]
    sampled = gd.mc_predict(executor, program, feed, chance, samples=50, progress=False)
    print("The chance that a sentence is positive, over 50 samples:")
    for sentence, mean, spread in zip(SENTENCES, sampled.mean, sampled.std, strict=True):
        print(f"  {mean:.3f} ± {spread:.3f}  {sentence}")

    with gd.program_guard(program):
        losses = layers.softmax_with_cross_entropy(logits, gd.data("label", ["batch"], "int64"))
        gd.optimizer.AdamW(learning_rate=3e-5).minimize(layers.mean(losses))
    (inputs, labels), (test, answers) = (
        reports(tokenizer, subjects) for subjects in (TRAINING_SUBJECTS, TEST_SUBJECTS)
    )
    (before,) = gd.predict(executor, program, test, [logits])
    data = {**inputs, "label": labels}
    gd.fit(executor, program, data, epochs=options.epochs, batch_size=8, progress=False)
    (after,) = gd.predict(executor, program, test, [logits])
    right = [int((scores.argmax(axis=1) == answers).sum()) for scores in (before, after)]
    print(f"\nOf {len(answers)} new lab reports, it got {right[0]} right, and now gets {right[1]}.")

    folder = options.out / "distilbert"
    module.load_state_dict(gd.torch.state_dict(program))
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.no_grad():
        saved = AutoModelForSequenceClassification.from_pretrained(folder)
        scores = saved(**{name: torch.from_numpy(array) for name, array in test.items()}).logits
    np.testing.assert_allclose(scores.numpy(), after, atol=1e-4)
    print(f"{folder} agrees in transformers.")

    path = options.out / "distilbert.onnx"
    gd.onnx.save(gd.optimize_for_inference(program, [logits]), path)
    (scores,) = onnxruntime.InferenceSession(path).run(None, test)
    np.testing.assert_allclose(scores, after, atol=1e-4)
    print(f"{path} agrees in ONNX Runtime.")


if __name__ == "__main__":
    main()
