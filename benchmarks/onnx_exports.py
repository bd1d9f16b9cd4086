"""Well-known models with seeded random weights, as PyTorch's exporter writes them."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.onnx import TrainingMode

IMAGE_AXES, TOKEN_AXES = {0: "batch"}, {0: "batch", 1: "length"}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [(3, 16), (16, 32), (32, 64), (64, 32), (48, 16)]
        self.blocks = nn.ModuleList(
            nn.Sequential(*self.layer(before, after), *self.layer(after, after))
            for before, after in sizes
        )
        self.pool, self.resize = nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
        self.transposed, self.head = nn.ConvTranspose2d(64, 32, 2, 2), nn.Conv2d(16, 2, 1)

    @staticmethod
    def layer(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()

    def forward(self, pixel_values):
        top = self.blocks[0](pixel_values)
        middle = self.blocks[1](self.pool(top))
        bottom = self.blocks[2](self.pool(middle))
        middle = self.blocks[3](torch.cat([self.transposed(bottom), middle], 1))
        return [self.head(self.blocks[4](torch.cat([self.resize(middle), top], 1)))]


class FirstOutput(nn.Module):
    """Takes the named inputs by position, as the exporter passes them."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def image(model, side=224):
    return model, {"pixel_values": torch.randn(1, 3, side, side)}, IMAGE_AXES


def text(model, length):
    tokens = torch.randint(model.config.vocab_size, (1, length))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, TOKEN_AXES


def resnet50():
    return image(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)))


def mobilenet_v2():
    return image(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000)))


def efficientnet_b0():
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = hf.EfficientNetConfig(**sizes, image_size=224, dropout_rate=0.2, num_labels=1000)
    return image(hf.EfficientNetForImageClassification(config))


def convnext():
    sizes = {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]}
    return image(hf.ConvNextForImageClassification(hf.ConvNextConfig(**sizes, num_labels=1000)))


def unet():
    return image(UNet(), 256)


def dinov2_small():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14}
    return image(hf.Dinov2Model(hf.Dinov2Config(**sizes, attn_implementation="eager")))


def distilbert():
    return text(hf.DistilBertModel(hf.DistilBertConfig(attn_implementation="eager")), 32)


def distilgpt2():
    config = hf.GPT2Config(n_layer=6, use_cache=False, attn_implementation="eager")
    return text(hf.GPT2LMHeadModel(config), 64)


def whisper_encoder():
    encoder = hf.WhisperModel(hf.WhisperConfig(attn_implementation="eager")).encoder
    return encoder, {"input_features": torch.randn(1, 80, 3000)}, IMAGE_AXES


BUILDERS = {
    "resnet50": resnet50,
    "mobilenet-v2": mobilenet_v2,
    "efficientnet-b0": efficientnet_b0,
    "convnext": convnext,
    "unet": unet,
    "dinov2-small": dinov2_small,
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "whisper-encoder": whisper_encoder,
    "distilbert-training": distilbert,
}


@torch.no_grad()
def unsettle(module, inputs):
    """Make the weights look trained: the exporter merges equal ones, and signals would vanish."""
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    for vector in module.parameters():
        if vector.ndim == 1:
            vector += 0.05 * torch.randn_like(vector)
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.momentum = 1.0
        norm.train()
    if norms:
        module(*inputs)


def export(name, path):
    """Write the model, and then a feed for it beside it."""
    torch.manual_seed(0)
    model, feed, axes = BUILDERS[name]()
    module, inputs = FirstOutput(model, list(feed)).eval(), tuple(feed.values())
    unsettle(module, inputs)
    training = name.endswith("-training")
    # ONNX Runtime's transformer optimizer looks for the TorchScript exporter's patterns.
    torch.onnx.export(
        module,
        inputs,
        path,
        dynamo=False,
        opset_version=17,
        input_names=list(feed),
        output_names=["output"],
        dynamic_axes=dict.fromkeys([*feed, "output"], axes),
        training=TrainingMode.TRAINING if training else TrainingMode.EVAL,
        do_constant_folding=not training,
    )
    np.savez(path.with_suffix(".npz"), **{key: value.numpy() for key, value in feed.items()})


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
