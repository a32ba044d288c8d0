"""Each layer and loss against PyTorch's: outputs and gradients, eager and compiled."""

from functools import partial

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import compare_layers, integers, normal, pair, torch, with_channels_last

from gradloom import nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def case(name, *arguments, inputs, call=None, training=True, **keywords):
    def check(**options):
        ours, theirs = pair(name, *arguments, **keywords)
        compare_layers(ours.train(training), theirs.train(training), *inputs, call=call, **options)

    return check


IMAGES, SEQUENCES = normal(2, 9, 7, 6), normal(3, 11, 6)
TIES = np.round(IMAGES) - 9
WIDE = np.concatenate([normal(61) * 3, np.float32([-90, -20, 0, 20, 90, 1e-6])])
on_values = partial(case, inputs=[WIDE])
on_images = partial(case, inputs=[IMAGES], call=with_channels_last)
on_sequences = partial(case, inputs=[SEQUENCES], call=with_channels_last)


def flat_results(layer, x, *state):
    output, final = layer(x, state if len(state) == 2 else state[0] if state else None)
    return (output, *final) if isinstance(final, tuple) else (output, final)


def packed(layer, x, lengths, *state):
    state = state if len(state) == 2 else state[0] if state else None
    if isinstance(layer, nn.Module):
        output, final = layer(x, state, lengths=lengths)
    else:
        rnn = torch.nn.utils.rnn
        output, final = layer(rnn.pack_padded_sequence(x, lengths, True, False), state)
        output, _ = rnn.pad_packed_sequence(output, True, total_length=x.shape[1])
    return (output, *final) if isinstance(final, tuple) else (output, final)


recurrent = partial(case, inputs=[SEQUENCES], call=flat_results, batch_first=True)
STATES = [normal(4, 3, 5, seed=1), normal(4, 3, 5, seed=2)]
LENGTHS = np.array([4, 10, 1])


def causal(layer, x):
    if isinstance(layer, nn.Module):
        return layer(x, is_causal=True)
    return layer(x, torch.ones(11, 11, dtype=torch.bool).triu(1))


block = partial(case, "TransformerEncoderLayer", 6, 2, 10, 0.0, batch_first=True)


def classes_last(loss, scores, target):
    if isinstance(loss, nn.Module):
        return loss(scores, target)
    is_soft = target.is_floating_point()
    return loss(scores.movedim(-1, 1), target.movedim(-1, 1) if is_soft else target)


def chances(*shape, seed=0):
    return 1 / (1 + np.exp(-2 * normal(*shape, seed=seed)))


LOGITS, LABELS = normal(3, 5, 7) * 9, np.where(integers(4, 3, 5) == 0, -100, integers(7, 3, 5))
SOFT, WEIGHTS = chances(3, 5, 7), torch.from_numpy(chances(7) * 3)
on_labels = partial(case, inputs=[LOGITS, LABELS], call=classes_last)
on_shares = partial(case, inputs=[LOGITS, SOFT], call=classes_last)
on_numbers = partial(case, inputs=[np.round(normal(9, 7) * 4) / 2, np.round(normal(9, 7, seed=1))])

# Those whose kernels differ most from the ones that other tests run.
ALWAYS_ON_EVERY_DEVICE = {
    "Conv1d": on_sequences("Conv1d", 6, 4, 3, 2, 2, 2, 2, False),
    "BatchNorm2d": on_images("BatchNorm2d", 6),
    "GRU": recurrent("GRU", 6, 5, bias=False),
}

ONE_OF_EACH = ALWAYS_ON_EVERY_DEVICE | {
    "Sigmoid": on_values("Sigmoid"),
    "Tanh": on_values("Tanh"),
    "SiLU": on_values("SiLU"),
    "LeakyReLU": on_values("LeakyReLU"),
    "ELU": on_values("ELU", 0.7),
    "GroupNorm": on_images("GroupNorm", 2, 6),
    "Upsample": on_images("Upsample", (4, 16), None, "bilinear"),
    "Softmax": case("Softmax", 1, inputs=[SEQUENCES]),
    "LogSoftmax": case("LogSoftmax", -1, inputs=[SEQUENCES]),
    "Embedding": case("Embedding", 5, 3, -2, inputs=[integers(5, 4, 9)]),
    "Conv2d": on_images("Conv2d", 6, 9, (2, 3), (2, 1), (1, 2), (1, 2), 3),
    "ConvTranspose2d": on_images("ConvTranspose2d", 6, 4, (3, 4), (2, 3), 1, (1, 2), 2),
    "MaxPool1d": on_sequences("MaxPool1d", 3, 2, 1, 2),
    "MaxPool2d": on_images("MaxPool2d", 2, ceil_mode=True, inputs=[TIES]),
    "AvgPool1d": on_sequences("AvgPool1d", 4, 3, 2),
    "AvgPool2d": on_images("AvgPool2d", (3, 4), 2, 1, True, False),
    "AdaptiveAvgPool1d": on_sequences("AdaptiveAvgPool1d", 1),
    "AdaptiveAvgPool2d": on_images("AdaptiveAvgPool2d", (4, 5)),
    "AdaptiveMaxPool1d": on_sequences("AdaptiveMaxPool1d", 1),
    "AdaptiveMaxPool2d": on_images("AdaptiveMaxPool2d", (4, 5), inputs=[TIES]),
    "BatchNorm1d": case("BatchNorm1d", 5, inputs=[normal(7, 5)], training=False),
    "RNN": recurrent("RNN", 6, 5),
    "LSTM": recurrent("LSTM", 6, 5),
    "TransformerEncoderLayer": block(inputs=[SEQUENCES], call=causal),
    "L1Loss": on_numbers("L1Loss"),
    "HuberLoss": on_numbers("HuberLoss", delta=1.5),
    "BCELoss": case("BCELoss", WEIGHTS, inputs=[chances(3, 5, 7, seed=1), SOFT]),
    "BCEWithLogitsLoss": case(
        "BCEWithLogitsLoss", WEIGHTS, pos_weight=WEIGHTS + 1, inputs=[np.round(LOGITS) * 9, SOFT]
    ),
    "NLLLoss": on_labels("NLLLoss", WEIGHTS),
    "CrossEntropyLoss": on_labels("CrossEntropyLoss", WEIGHTS, label_smoothing=0.2),
    "CrossEntropyLoss of shares": on_shares("CrossEntropyLoss", WEIGHTS, label_smoothing=0.2),
}

CASES = ONE_OF_EACH | {
    "Identity": on_values("Identity", 3, unused=True),
    "LeakyReLU turned round": on_values("LeakyReLU", -0.5),
    "LeakyReLU flat": on_values("LeakyReLU", 0.0),
    "GroupNorm of sequences": on_sequences("GroupNorm", 6, 6, 0.1, False),
    "GroupNorm of rows": case("GroupNorm", 2, 6, bias=False, inputs=[normal(3, 6)]),
    "Upsample doubling": on_images("Upsample", None, 2),
    "Upsample by fractions": on_images("Upsample", None, (1.7, 0.5)),
    "Upsample to a size": on_sequences("Upsample", 30),
    "Upsample linear": on_sequences("Upsample", None, 2.3, "linear"),
    "Upsample from corner to corner": on_images("Upsample", (1, 12), None, "bilinear", True),
    "Conv1d same": on_sequences("Conv1d", 6, 3, 4, padding="same"),
    "Conv2d plain": on_images("Conv2d", 6, 5, 3),
    "Conv2d same": on_images("Conv2d", 6, 1, (5, 2), 1, "same"),
    "Conv2d depthwise": on_images("Conv2d", 6, 12, 3, padding=1, groups=6),
    "ConvTranspose2d plain": on_images("ConvTranspose2d", 6, 6, 6),
    "ConvTranspose2d with gaps": on_images("ConvTranspose2d", 6, 2, 2, 3, 0, 2, bias=False),
    "ConvTranspose2d dilated": on_images("ConvTranspose2d", 6, 3, 3, 1, (1, 5), 2, 3, True, 3),
    "MaxPool2d plain": on_images("MaxPool2d", 2),
    "MaxPool2d dilated": on_images("MaxPool2d", (3, 2), (1, 2), (1, 0), (2, 1)),
    "MaxPool2d rounded up past the end": on_images("MaxPool2d", 2, 2, 1, ceil_mode=True),
    "MaxPool2d rounded up to one": on_images("MaxPool2d", 8, ceil_mode=True),
    "AvgPool2d plain": on_images("AvgPool2d", 2),
    "AvgPool2d rounded up": on_images("AvgPool2d", (4, 3), (3, 4), 1, True),
    "AvgPool2d by a divisor": on_images("AvgPool2d", 3, 2, 1, divisor_override=5),
    "AvgPool1d without the padding": on_sequences("AvgPool1d", 3, 1, 1, False, False),
    "AdaptiveAvgPool2d global": on_images("AdaptiveAvgPool2d", 1),
    "AdaptiveAvgPool2d enlarging": on_images("AdaptiveAvgPool2d", (None, 10)),
    "AdaptiveAvgPool1d uneven": on_sequences("AdaptiveAvgPool1d", 4),
    "AdaptiveMaxPool2d global": on_images("AdaptiveMaxPool2d", 1, inputs=[TIES]),
    "AdaptiveMaxPool1d uneven": on_sequences("AdaptiveMaxPool1d", 4),
    "BatchNorm1d of rows": case("BatchNorm1d", 5, inputs=[normal(7, 5)]),
    "BatchNorm1d of sequences": on_sequences("BatchNorm1d", 6, 0.1, affine=False),
    "BatchNorm2d in eval mode": on_images("BatchNorm2d", 6, training=False),
    "BatchNorm2d without statistics": on_images(
        "BatchNorm2d", 6, track_running_stats=False, bias=False, training=False
    ),
    "RNN relu": recurrent(
        "RNN", 6, 5, 2, "relu", bidirectional=True, inputs=[SEQUENCES, STATES[0]]
    ),
    "RNN of one step": recurrent("RNN", 6, 5, inputs=[SEQUENCES[:1, :1]]),
    "LSTM deep": recurrent("LSTM", 6, 5, 2, bidirectional=True, inputs=[SEQUENCES, *STATES]),
    "LSTM of one sequence": recurrent(
        "LSTM", 6, 5, 4, False, inputs=[SEQUENCES[0], STATES[0][:, 0], STATES[1][:, 0]]
    ),
    "LSTM with lengths": recurrent(
        "LSTM", 6, 5, 2, bidirectional=True, inputs=[SEQUENCES, LENGTHS, *STATES], call=packed
    ),
    "GRU deep": recurrent("GRU", 6, 5, 2, bidirectional=True, inputs=[SEQUENCES, STATES[0]]),
    "GRU with lengths": recurrent("GRU", 6, 5, inputs=[SEQUENCES, LENGTHS], call=packed),
    "GRU dropping all": recurrent("GRU", 6, 5, 3, dropout=1.0),
    "GRU in eval mode": recurrent("GRU", 6, 5, 3, dropout=0.5, training=False),
    "TransformerEncoderLayer norm first": block(
        "gelu",
        1e-2,
        norm_first=True,
        bias=False,
        inputs=[SEQUENCES, np.arange(11) >= LENGTHS[:, None]],
        call=lambda layer, x, padding: layer(x, src_key_padding_mask=padding),
    ),
    "L1Loss none": on_numbers("L1Loss", reduction="none"),
    "HuberLoss sum": case("HuberLoss", "sum", inputs=[normal(9, 7), normal(9, 7, seed=1)]),
    "BCELoss none": case("BCELoss", reduction="none", inputs=[chances(9), chances(9, seed=1)]),
    "BCEWithLogitsLoss plain": case("BCEWithLogitsLoss", inputs=[WIDE, chances(67)]),
    "NLLLoss none": on_labels("NLLLoss", reduction="none"),
    "CrossEntropyLoss weighted": on_labels("CrossEntropyLoss", WEIGHTS),
    "CrossEntropyLoss smoothed": on_labels("CrossEntropyLoss", label_smoothing=0.1),
    "CrossEntropyLoss all smoothed": on_labels(
        "CrossEntropyLoss", WEIGHTS, reduction="none", label_smoothing=1.0
    ),
    "CrossEntropyLoss of plain shares": on_shares("CrossEntropyLoss", reduction="none"),
}


@pytest.mark.parametrize("name", CASES)
def test_eager_and_compiled(name):
    CASES[name](eager=True)
    CASES[name]()


@pytest.mark.parametrize("name", ALWAYS_ON_EVERY_DEVICE)
def test_compiled_on_every_device(device, name):
    CASES[name]()


@pytest.mark.long
@pytest.mark.parametrize("eager", [False, True], ids=["compiled", "eager"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_each_layer_on_every_device(device, name, eager):
    CASES[name](eager=eager)


@pytest.mark.parametrize(
    "name",
    [
        "SiLU",
        "Embedding",
        "ConvTranspose2d",
        "AvgPool2d",
        "BatchNorm2d",
        "BatchNorm1d",
        "HuberLoss sum",
        "BCEWithLogitsLoss plain",
        "CrossEntropyLoss",
        "CrossEntropyLoss of shares",
    ],
)
def test_second_derivatives(name):
    CASES[name](second=True)
