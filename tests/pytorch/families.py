"""Small models of each family, from configurations, and inputs for them of any batch size."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

WORDS = 23
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 24}
RATES = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2}
TWO_STACKS = {"d_model": 16, "dropout": 0.1, "attention_dropout": 0.2, "activation_dropout": 0.15}
for _side in ("encoder", "decoder"):
    TWO_STACKS |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def words(rows, length=5):
    return torch.randint(3, WORDS, (rows, length))


def text(rows):
    """Each row but the first is padded."""
    mask = torch.arange(7) < 7 - torch.arange(rows)[:, None] % 4
    return {"input_ids": words(rows, 7) * mask, "attention_mask": mask.long()}


def two_texts(rows):
    return text(rows) | {"decoder_input_ids": words(rows)}


def images(size, name="pixel_values"):
    return lambda rows: {name: torch.randn(rows, 3, size, size)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom = self.block(3, 4), self.block(4, 8)
        self.grow, self.up = nn.ConvTranspose2d(8, 4, 2, stride=2), self.block(16, 4)
        self.head = nn.Conv2d(4, 2, 1)

    @staticmethod
    def block(channels, filters):
        convolution = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.ReLU(True), nn.Dropout2d(0.2))

    def forward(self, image):
        skip = self.down(image)
        low = self.bottom(functional.max_pool2d(skip, 2))
        smooth = functional.interpolate(low, scale_factor=2, mode="bilinear")
        return self.head(self.up(torch.cat([skip, self.grow(low), smooth], dim=1)))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(16, 2, 1, 1, 24, dropout=0.15, batch_first=True)

    def forward(self, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return self.transformer(source, target, tgt_mask=causal, **masks)


def sequences(rows):
    padding = text(rows)["attention_mask"] == 0
    return {
        "source": torch.randn(rows, 7, 16),
        "target": torch.randn(rows, 5, 16),
        "padding": padding,
    }


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 8, 3, batch_first=True, dropout=0.3, bidirectional=True)
        self.head = nn.Linear(16, 4)

    def forward(self, tokens):
        outputs, states = self.lstm(self.embedding(tokens))
        return self.head(outputs), states


def lstm():
    return Tagger(), lambda rows: {"tokens": text(rows)["input_ids"]}


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SMALL, **RATES, **TOKENS)), text


def gpt2():
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=16, attn_pdrop=0.2, **TOKENS)
    return hf.GPT2LMHeadModel(config), text


def llama():
    config = hf.LlamaConfig(**SMALL, **TOKENS, num_key_value_heads=1, attention_dropout=0.2)
    return hf.LlamaForCausalLM(config), text


def t5():
    config = hf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, **TOKENS)
    return hf.T5ForConditionalGeneration(config), two_texts


def vit():
    config = hf.ViTConfig(**SMALL, **RATES, image_size=8, patch_size=4, num_labels=9)
    return hf.ViTForImageClassification(config), images(8)


def convnext():
    stages = {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [2, 1], "patch_size": 2}
    config = hf.ConvNextConfig(
        **stages, drop_path_rate=0.4, layer_scale_init_value=1.0, num_labels=9
    )
    return hf.ConvNextForImageClassification(config), images(8)


def mobilenet():
    config = hf.MobileNetV2Config(depth_multiplier=0.1, finegrained_output=False, num_labels=9)
    return hf.MobileNetV2ForImageClassification(config), images(16)


def whisper():
    lengths = {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8}
    config = hf.WhisperConfig(**TWO_STACKS, **TOKENS, **lengths, decoder_start_token_id=1)
    return hf.WhisperForConditionalGeneration(config), lambda rows: {
        "input_features": torch.randn(rows, 4, 12),
        "decoder_input_ids": words(rows),
    }


def unet():
    return UNet(), images(8, "image")


def transformer():
    return Translator(), sequences


def swin():
    stages = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "drop_path_rate": 0.3}
    config = hf.SwinConfig(
        **stages, **RATES, image_size=8, patch_size=2, window_size=2, num_labels=9
    )
    return hf.SwinForImageClassification(config), images(8)


def deberta():
    relative = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
    return hf.DebertaV2Model(hf.DebertaV2Config(**SMALL, **RATES, **TOKENS, **relative)), text


def bart():
    return hf.BartForConditionalGeneration(hf.BartConfig(**TWO_STACKS, **TOKENS)), text


def efficientnet():
    blocks = {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24]}
    blocks |= {"strides": [1, 2], "num_block_repeats": [1, 2], "expand_ratios": [1, 2]}
    widths = {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320}
    config = hf.EfficientNetConfig(**blocks, **widths, num_labels=9)
    return hf.EfficientNetForImageClassification(config), images(16)


def wav2vec2():
    front = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3]}
    front |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**SMALL, **TOKENS, **front, layerdrop=0.0, apply_spec_augment=False)
    return hf.Wav2Vec2ForCTC(config), lambda rows: {
        "input_values": torch.randn(rows, 49),
        "attention_mask": text(rows)["attention_mask"].repeat_interleave(7, dim=1),
    }


def detr():
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_indices=[1])
    config = hf.DetrConfig(**TWO_STACKS, backbone_config=backbone, num_queries=3)
    return hf.DetrForObjectDetection(config), images(16)


FAMILIES = [bert, gpt2, llama, t5, vit, convnext, mobilenet, whisper, unet, transformer, lstm]
MORE_FAMILIES = [swin, deberta, bart, efficientnet, wav2vec2, detr]


def built(family):
    """In eval mode, with weights and statistics of a size at which every branch matters."""
    torch.manual_seed(0)
    module, inputs = family()
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            else:
                weight.normal_(float(name.endswith("weight")), 0.2)
        for part in module.modules():
            if isinstance(part, nn.BatchNorm2d):
                part.running_mean.normal_(std=0.2)
                part.running_var.uniform_(0.5, 2)
    return module.eval(), inputs
