"""The real models that are trained, each as a module from a batch to its loss."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from benchmarks.onnx_exports import unsettle

CLASSES = 10
_VIT = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3}
_BUILDERS = {
    "distilbert": lambda p: hf.DistilBertForSequenceClassification(
        hf.DistilBertConfig(
            num_labels=CLASSES, dropout=p, attention_dropout=p, seq_classif_dropout=p
        )
    ),
    "resnet18": lambda p: hf.ResNetForImageClassification(
        hf.ResNetConfig(
            num_labels=CLASSES, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
        )
    ),
    "mobilenet-v2": lambda p: hf.MobileNetV2ForImageClassification(
        hf.MobileNetV2Config(num_labels=CLASSES, classifier_dropout_prob=p)
    ),
    "vit": lambda p: hf.ViTForImageClassification(
        hf.ViTConfig(
            **_VIT,
            intermediate_size=768,
            image_size=256,
            patch_size=8,
            num_labels=CLASSES,
            hidden_dropout_prob=p,
            attention_probs_dropout_prob=p,
        )
    ),
}


class Classifier(nn.Module):
    def __init__(self, work):
        super().__init__()
        torch.manual_seed(0)
        self.model = _BUILDERS[work.model](work.rate)
        unsettle(self.model.eval(), [torch.as_tensor(work.examples()[0][0])])
        for norm in (each for each in self.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.momentum = 0.1
        self.train()

    def forward(self, x, labels):
        logits = self.model(x).logits
        return functional.cross_entropy(logits, labels), logits


def save_program(work):
    """Write the model as graphdrop loads it from PyTorch."""
    import graphdrop as gd

    example = tuple(map(torch.as_tensor, work.examples()[0]))
    gd.save(gd.torch.load(Classifier(work), example), work.program_file())
