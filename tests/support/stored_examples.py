"""A small example of each type of layer and each kind of preprocessing that a model file stores."""

import gradloom as gl
from gradloom import models, nn
from gradloom.formats.predecessors.layers import NeurexFirstValues, NeurexIds
from gradloom.formats.predecessors.tensorloop_model import TensorloopTransformer
from gradloom.formats.predecessors.tensorloop_tokenizer import TensorloopTokenizer


def small_layers():
    """Arguments differ from their defaults, so that one which is not stored shows."""
    return [
        nn.AdaptiveAvgPool1d(2),
        nn.AdaptiveAvgPool2d((2, None)),
        nn.AdaptiveMaxPool1d(2),
        nn.AdaptiveMaxPool2d((1, 2)),
        nn.AvgPool1d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(3, 2, 1, True, False, 2),
        nn.BCELoss([0.5, 2.0], reduction="sum"),
        nn.BCEWithLogitsLoss(pos_weight=[3.0]),
        nn.BatchNorm1d(2, 0.1, None, False),
        nn.BatchNorm2d(2, momentum=0.5, bias=False),
        nn.Conv1d(2, 4, 3, 2, "same", 2, 2, False),
        nn.Conv2d(2, 2, (1, 2), padding=((0, 1), (2, 0)), groups=2),
        nn.ConvTranspose2d(2, 2, 3, 2, 1, 1, 2, False, 2),
        nn.CrossEntropyLoss([1.0, 2.0], ignore_index=1, label_smoothing=0.1),
        nn.Dropout(0.1),
        nn.Embedding(3, 2, padding_idx=1),
        nn.EveryStep(),
        nn.Flatten(0, 1),
        nn.GELU("tanh"),
        nn.GRU(2, 1, 2, False, dropout=0.1),
        nn.HuberLoss(delta=2.0),
        nn.Identity(),
        nn.L1Loss(reduction="none"),
        nn.LSTM(2, 1, bidirectional=True),
        nn.LastStep(),
        nn.LayerNorm((2, 2), 0.1, bias=False),
        nn.LeakyReLU(0.2),
        nn.Linear(2, 1, False),
        nn.LogSoftmax(0),
        nn.MSELoss(reduction="sum"),
        nn.MaxPool1d(2, 1, 1, 2, ceil_mode=True),
        nn.MaxPool2d(2, 1, ((0, 1), (0, 1))),
        nn.MeanBiasLoss(reduction="sum"),
        nn.ModuleList([nn.Tanh()]),
        nn.MultiheadAttention(2, 2, 0.1, False, kdim=1),
        nn.NLLLoss([1.0, 2.0], ignore_index=0),
        nn.RMSNorm(2, 0.1),
        nn.RNN(2, 1, nonlinearity="sigmoid"),
        nn.ReLU(),
        nn.Reshape(2, -1),
        nn.Sequential(nn.Reshape(2, 2, 1), nn.Conv2d(1, 1, 2), nn.MaxPool2d(1)),
        nn.SiLU(),
        nn.Sigmoid(),
        nn.Softmax(1),
        nn.Tanh(),
        nn.TransformerEncoderLayer(2, 1, 2, 0.2, "gelu", 0.1, norm_first=True, is_causal=True),
        models.Autoencoder((2, 1), 1, (2,), True),
        models.CNN((4, 4, 1), 2, (1,), 2, 0.1, True),
        models.GPT(3, 2, 1, 1, 2, 0.1),
        models.MLP(2, 1, (2, 1), 0.1, "tanh"),
        models.RNNClassifier(3, 2, 1, 1, 2, "gru", True, 0.1, 1),
        NeurexFirstValues(3, 2),
        NeurexIds(2),
        TensorloopTransformer(3, 2, 1, 2, "2.1.78", True),
    ]


def later_layers():
    """Types that are newer than files/every-type-v1.safetensors."""
    return [
        models.Decoder(
            3, 4, 2, 1, 2, window=2, global_layers=[1], qk_norm=True, biases=["qkv"], logit_cap=9
        ),
        models.Llama(3, 4, 1, 1, 2, rotary_scaling={"rope_type": "linear", "factor": 2}),
        nn.ELU(0.5),
        nn.GroupNorm(2, 4, 0.1),
        nn.GroupNorm(1, 2, affine=False),
        nn.Upsample((3, 2), mode="bilinear", align_corners=True),
        nn.Upsample(scale_factor=1.5),
        models.TableEnsemble(5, 2, (3,), 2, 0.1, True, 2, 3, 1, 2, True),
    ]


def preprocessings():
    columns = {
        "size": [1.5, None, 2.25, 7.0] * 5,
        "day": ["2024-01-31", "2024-02-15", "2023-05-06", "2022-12-24"] * 5,
        "colour": ["red", "blue"] * 10,
        "note": [f"some words on case {n} and more words" for n in range(20)],
        "label": ["a", "a", "b", "b"] * 5,
    }
    return [
        gl.data.CharacterTokenizer("ab lower."),
        gl.data.ImagePreprocessing((2, 1, 1), ["a", "b"], mean=[0.5], std=[2.0]),
        gl.data.SubwordTokenizer.from_text("low lower lowest " * 3, 260),
        gl.data.WordTokenizer(["a", "b"]),
        gl.data.table(columns, "label", types={"note": "text"}).preprocessing,
        TensorloopTokenizer(["$12", "$130", "a"], 1),
    ]
